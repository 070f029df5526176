"""Plays a malicious client's rounds."""

from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedcouple.client.attacks import Coalition, Trained, build_attack
from fedcouple.client.attacks.disguises import disguised
from fedcouple.client.attacks.evasion import COPY, Evasion
from fedcouple.client.attacks.vectors import scaled
from fedcouple.config import Training
from fedcouple.defence.layout import Arrays
from fedcouple.scenario.attacks import options_of
from fedcouple.scenario.truth import MEMORY, SEATED, attacks_in

if TYPE_CHECKING:
    from fedcouple.client.local import LocalClient


class Attacker:
    def __init__(self, client: LocalClient) -> None:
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
        trained = self._sent(coalition)
        self._changed = coalition.changed_memory()
        self._memory = self._memory | self._changed
        return trained.applied_to(arrays), trained.loss

    def _sent(self, coalition: Coalition) -> Trained:
        options = self._options
        strength = min((coalition.round - self.client.config.attack.start + 1) / options.ramp, 1)
        if not options.evade:
            return disguised(coalition, options, self._poisoned(coalition), strength)

        def plan() -> tuple[dict[int, Trained], dict[int, Arrays]]:
            views = {index: coalition.as_member(index) for index in coalition.seated}
            poisoned = {index: self._poisoned(view) for index, view in views.items()}
            sent, filter_ = Evasion(views, options).choose(poisoned, strength)
            views[min(views)].memory[COPY] = filter_
            return sent, {index: view.memory for index, view in views.items()}

        sent, memories = coalition.shared("evasion", plan)
        coalition.memory.update(memories[coalition.index])
        return sent[coalition.index]

    def _poisoned(self, coalition: Coalition) -> Trained:
        self.attack.coalition = coalition
        trained = self.attack.craft()
        return trained.sending(scaled(trained.update, self.client.config.attack.scale))
