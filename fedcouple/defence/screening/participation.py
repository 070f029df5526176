"""Keeps a client from buying influence by being available more often than the others."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import bdtrc

WINDOW = 30  # rounds
LEVEL = 0.02


class Participation:
    def __init__(self) -> None:
        self._rounds: deque[tuple[list[str], int]] = deque(maxlen=WINDOW)

    def factors(self, clients: Sequence[str], population: int) -> np.ndarray:
        """Count this round. A client seen more than chance explains gets the weight of its fair share."""
        self._rounds.append((list(clients), max(population, len(clients))))
        seen = Counter(client for present, _ in self._rounds for client in present)
        counts = np.array([seen[client] for client in clients])
        fair = sum(len(present) / size for present, size in self._rounds)
        rounds = len(self._rounds)
        unexplained = bdtrc(counts - 1, rounds, min(fair / rounds, 1.0)) < LEVEL
        return np.where(unexplained, fair / counts, 1.0)

    def state(self) -> dict[str, Any]:
        return {"rounds": list(self._rounds)}

    def restore(self, state: dict[str, Any]) -> None:
        self._rounds.extend(state["rounds"])
