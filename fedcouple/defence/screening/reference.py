"""The federation's own recent updates, which every threshold is calibrated on."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fedcouple.defence.screening.traits import Traits

CAPACITY = 96
MAX_VOTES = 8  # older updates of a small federation describe a model that is gone


class Reference:
    """The latest trusted updates, the same number from each client, so that availability buys no votes."""

    def __init__(self) -> None:
        self.clients: list[str] = []
        self.traits: Traits = {}

    def __len__(self) -> int:
        return len(self.clients)

    def joined(self, clients: Sequence[str], traits: Traits, chosen: np.ndarray) -> "Reference":
        """A reference that also holds the chosen updates."""
        both = Reference()
        both.clients = self.clients + [client for client, use in zip(clients, chosen, strict=True) if use]
        both.traits = {
            name: np.concatenate([self.traits.get(name, values[:0]), values[chosen]])
            for name, values in traits.items()
        }
        return both

    def trim(self, population: int, distrusted: Collection[str]) -> None:
        depth = min(MAX_VOTES, math.ceil(CAPACITY / max(population, len(set(self.clients)), 1)))
        votes: Counter[str] = Counter()
        newest_first = []
        for row, client in reversed(list(enumerate(self.clients))):
            votes[client] += 1
            if votes[client] <= depth and client not in distrusted:
                newest_first.append(row)
        rows = newest_first[:CAPACITY][::-1]
        self.clients = [self.clients[row] for row in rows]
        self.traits = {name: values[rows] for name, values in self.traits.items()}

    def state(self) -> dict[str, Any]:
        return {"clients": list(self.clients), "traits": dict(self.traits)}

    def restore(self, state: dict[str, Any]) -> None:
        self.clients, self.traits = state["clients"], state["traits"]
