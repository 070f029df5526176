"""Scores the global model on the server's test set."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcouple.config import Config
from fedcouple.defence.layout import Arrays
from fedcouple.scenario.trigger import stamped
from fedcouple.seeds import stream
from fedcouple.tasks.models import build_model
from fedcouple.tasks.task import Examples, Schema, Task
from fedcouple.tasks.tuning import for_evaluation, pick_device, tuned
from fedcouple.tasks.weights import load_arrays

BATCH_VALUES = 50_000  # of input: a small network's activations then stay in the cache
seeding = threading.Lock()  # torch has one generator, and a sweep's jobs share the process
_workers = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))


def initial_model(config: Config, schema: Schema) -> nn.Module:
    with seeding:
        torch.manual_seed(int(stream(config.seed, "model").integers(2**63)))
        return tuned(build_model(config, schema), schema.shape, pick_device(config.engine.device))


def scores_of(labels: np.ndarray, predictions: np.ndarray, classes: int) -> dict[str, Any]:
    """Accuracy, and each class's recall and F1: None for a class that has no test example."""
    held = np.bincount(labels, minlength=classes)
    named = np.bincount(predictions, minlength=classes)
    hits = np.bincount(labels[labels == predictions], minlength=classes)
    return {
        "accuracy": round(float(hits.sum() / held.sum()), 6),
        "recall": [round(float(h / n), 6) if n else None for h, n in zip(hits, held, strict=True)],
        "f1": [
            round(float(2 * h / (n + m)), 6) if n else None for h, n, m in zip(hits, held, named, strict=True)
        ],
    }


@torch.inference_mode()
def losses_of(model: nn.Module, arrays: Arrays, schema: Schema, examples: Examples) -> np.ndarray:
    """The cross-entropy of each example."""
    load_arrays(model, arrays)
    device, losses = next(model.parameters()).device, []
    for rows in np.array_split(np.arange(len(examples)), -(-len(examples) // 256)):
        batch = examples.take(rows)
        logits = model.eval()(torch.from_numpy(schema.features(batch.inputs)).to(device)).float().cpu()
        losses.append(nn.functional.cross_entropy(logits, torch.tensor(batch.labels), reduction="none"))
    return torch.cat(losses).numpy()


class Evaluator:
    def __init__(self, model: nn.Module, task: Task, backdoor_target: int | None = None) -> None:
        self._model, self._task, self._backdoor_target = model, task, backdoor_target
        self._device = next(model.parameters()).device
        self._batch = int(np.clip(BATCH_VALUES // np.prod(task.schema.shape), 16, 1024))
        if self._device.type == "cuda":
            self._batch *= 16

    def evaluate(self, arrays: Arrays) -> tuple[dict[str, Any], list[list[int]]]:
        """The scores, and the confusion matrix's cells above 0 as (label, prediction, count)."""
        load_arrays(self._model, arrays)
        test = self._task.test
        model = for_evaluation(self._model, self._features(test.inputs[:2]))
        labels, predictions = np.asarray(test.labels), self._predict(model, test.inputs)
        classes = len(self._task.schema.classes)
        scores = scores_of(labels, predictions, classes)
        if (target := self._backdoor_target) is not None:
            triggered = self._predict(model, stamped(test.inputs[labels != target]))
            scores["attack_success"] = round(float(np.mean(triggered == target)), 6)
        cells, counts = np.unique(labels * classes + predictions, return_counts=True)
        return scores, np.stack([cells // classes, cells % classes, counts], axis=1).tolist()

    def _features(self, inputs: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._task.schema.features(inputs)).to(self._device)

    def _predict(self, model: nn.Module, inputs: np.ndarray) -> np.ndarray:
        @torch.inference_mode()
        def predict(start: int) -> np.ndarray:
            batch = inputs[start : start + self._batch]
            # One example goes twice: a model that calls `squeeze()` or uses batch statistics needs two.
            logits = model(self._features(batch if len(batch) > 1 else batch[[0, 0]]))
            return logits[: len(batch)].argmax(dim=1).cpu().numpy()

        return np.concatenate(list(_workers.map(predict, range(0, len(inputs), self._batch))))
