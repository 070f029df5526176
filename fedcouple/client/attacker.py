"""Plays a malicious client's rounds."""

from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedcouple.client.attacks import Coalition, Trained, build_attack
from fedcouple.client.attacks.disguises import blind_head, honest_head
from fedcouple.client.attacks.vectors import blend, scaled
from fedcouple.config import Training
from fedcouple.defence.layout import Arrays
from fedcouple.scenario.attacks import options_of
from fedcouple.scenario.truth import MEMORY, SEATED, attacks_in

if TYPE_CHECKING:
    from fedcouple.client.local import LocalClient


class Attacker:
    def __init__(self, client: "LocalClient") -> None:
        self.client = client
        self.attack = build_attack(client.config, client.schema)
        self._options = options_of(client.config.attack)
        self._seated = [client.index]
        self._memory: dict[str, np.ndarray] = {}
        self._changed: dict[str, np.ndarray] = {}

    def brief(self, instruction: RecordDict) -> None:
        """Take what a simulation passes among attackers. A deployed one keeps its memory to itself."""
        if not self.client.deployed and SEATED in instruction:
            self._seated = instruction.config_records[SEATED]["indices"]  # type: ignore[assignment]
            self._memory = {name: array.numpy() for name, array in instruction.array_records[MEMORY].items()}

    def debrief(self, reply: RecordDict) -> None:
        if not self.client.deployed and self._changed:
            reply[MEMORY] = ArrayRecord({name: Array(values) for name, values in self._changed.items()})

    def train(self, arrays: Arrays, number: int, training: Training) -> tuple[dict[str, np.ndarray], float]:
        """What the client sends in a round, poisoned if it attacks in that round, and the loss."""
        client, self._changed = self.client, {}
        if not attacks_in(client.config.attack, client.config.seed, client.index, number):
            return client.fit(arrays, client.examples, number, training)
        coalition = Coalition(client, arrays, number, training, self._seated, self._memory)
        trained = self._poisoned(coalition)
        self._changed = coalition.changed_memory()
        self._memory = self._memory | self._changed
        return trained.applied_to(arrays), trained.loss

    def _poisoned(self, coalition: Coalition) -> Trained:
        settings, options = self.client.config.attack, self._options
        self.attack.coalition = coalition
        trained = self.attack.craft()
        update = scaled(trained.update, settings.scale)
        strength = (coalition.round - settings.start + 1) / options.ramp
        if options.disguise == "none" and strength >= 1:
            return trained.sending(update)
        honest, bound = coalition.honest, {"bound": options.bound} if options.bound else {}
        if options.disguise == "honest-head":
            update = honest_head(honest.update, update, coalition.head, **bound)
        elif options.disguise == "blind-head":
            update = blind_head(honest.update, update, coalition.head, coalition.model, **bound)
        return honest.sending(blend(honest.update, update, min(strength, 1)))
