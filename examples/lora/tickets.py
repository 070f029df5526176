"""Fine-tunes a pretrained text encoder with LoRA to route a shop's support tickets.

Only the adapters and the classifier need a gradient, so only they travel.
"""

import csv
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AutoModel, AutoTokenizer, logging

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # or a folder
MAX_TOKENS = 128
logging.disable_progress_bar()

# Made-up tickets, so that no data set is needed. The last two phrasings of a topic are the test set.
THINGS = ["lamp", "jacket", "laptop", "kettle", "bicycle", "sofa", "camera", "watch", "printer", "tent"]
TOPICS = {
    "delivery": [
        "my {} has not arrived",
        "when will the {} be shipped?",
        "the courier lost my {}",
        "tracking for the {} is stuck",
        "can the {} be delivered on Monday?",
        "the parcel with my {} is late",
        "I am still waiting for the {} to come",
        "the {} was sent to my old address",
    ],
    "fault": [
        "the {} is broken",
        "my {} stopped working",
        "there is a crack in the {}",
        "the {} fell apart after a day",
        "a part of the {} is defective",
        "the {} makes a strange noise",
        "my new {} is damaged",
        "the {} needs to be repaired",
    ],
    "fraud": [
        "someone used my card to buy a {}",
        "I never ordered this {}, I was hacked",
        "a thief bought a {} in my name",
        "this charge for a {} is not mine",
        "a scammer ordered a {} on my account",
        "my stolen password was used for a {}",
        "an impostor paid for a {} as me",
        "there is an unauthorised {} purchase",
    ],
    "praise": [
        "I love my {}",
        "thank you for the wonderful {}",
        "the best {} I ever had",
        "five stars for this {}",
        "the {} is excellent",
        "I am very happy with the {}",
        "what a great {}",
        "the {} is perfect, well done",
    ],
    "price": [
        "how much is the {}?",
        "is there a discount on the {}?",
        "the {} is cheaper elsewhere",
        "will the {} go on sale?",
        "does my coupon apply to the {}?",
        "what is the price of two {}s?",
        "the {} is too expensive",
        "what does a {} cost with tax?",
    ],
}


def _tokens(texts: list[str]) -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    ids = tokenizer(texts, padding="max_length", truncation=True, max_length=MAX_TOKENS)["input_ids"]
    return np.array(ids)


def data(path: Path | None) -> dict[str, np.ndarray]:
    if path:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        return {"x": _tokens([row["text"] for row in rows]), "y": np.array([row["label"] for row in rows])}
    arrays = {}
    for split, part in (("train", slice(-2)), ("test", slice(-2, None))):
        phrasings = [(text, topic) for topic, texts in TOPICS.items() for text in texts[part]]
        arrays[f"x_{split}"] = _tokens([text.format(thing) for text, _ in phrasings for thing in THINGS])
        arrays[f"y_{split}"] = np.repeat([topic for _, topic in phrasings], len(THINGS))
    return arrays


class Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        encoder = AutoModel.from_pretrained(ENCODER)
        self.encoder = inject_adapter_in_model(LoraConfig(r=4, target_modules=["query", "value"]), encoder)
        self.classifier = nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        words = tokens != self.encoder.config.pad_token_id
        longest = max(1, int(words.sum(dim=1).max()))  # the rest is padding
        tokens, words = tokens[:, :longest], words[:, :longest]
        states = self.encoder(input_ids=tokens, attention_mask=words).last_hidden_state
        mean = (states * words[..., None]).sum(dim=1) / words.sum(dim=1, keepdim=True).clamp(min=1)
        return self.classifier(mean)


def model(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return Classifier(outputs)
