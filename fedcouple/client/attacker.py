"""Plays a malicious client's rounds."""

from typing import TYPE_CHECKING

import numpy as np

from fedcouple.client.attacks import build_attack
from fedcouple.config import Training
from fedcouple.defence.head import find_head
from fedcouple.defence.layout import Arrays, Layout
from fedcouple.scenario.truth import attacks_in
from fedcouple.seeds import stream

if TYPE_CHECKING:
    from fedcouple.client.local import LocalClient


class Attacker:
    def __init__(self, client: "LocalClient") -> None:
        self.client = client
        self.attack = build_attack(client.config, client.schema)

    def train(self, arrays: Arrays, number: int, training: Training) -> tuple[dict[str, np.ndarray], float]:
        """What the client sends in a round, poisoned if it attacks in that round, and the loss."""
        client, attack = self.client, self.attack
        seed, settings, index = client.config.seed, client.config.attack, client.index
        if not attacks_in(settings, seed, index, number):
            return client.fit(arrays, client.examples, number, training)
        # The same stream in every round, so that an attacker keeps to the examples it chose.
        examples = attack.poison_data(client.examples, stream(seed, "poison data", index))
        frozen = []
        if settings.freeze_output and (head := find_head(Layout(arrays))):
            frozen = [name for name in (head.weight, head.bias) if name]
        trained, loss = client.fit(arrays, examples, number, training, frozen=frozen)
        names = [name for name, _ in client.model.named_parameters() if name in arrays]
        update = {name: trained[name] - arrays[name] for name in names}
        poisoned = attack.poison_update(update, stream(seed, "poison update", number, index))
        for name, values in poisoned.items():
            trained[name] = np.asarray(arrays[name] + settings.scale * values, arrays[name].dtype)
        return trained, loss
