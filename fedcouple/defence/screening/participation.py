"""Keeps a client from buying influence by being available more often than the others."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import bdtrc

WINDOW = 30  # rounds
UNEVEN = 4.5  # σ by which repeat visits must exceed those of uniform sampling before anyone is capped
LEVEL, LONE_LEVEL = 0.02, 1e-6  # for one client's count, with and without that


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
        level = LEVEL if self._is_uneven(seen) else LONE_LEVEL
        return np.where(bdtrc(counts - 1, rounds, min(fair / rounds, 1.0)) < level, fair / counts, 1.0)

    def _is_uneven(self, seen: Counter[str]) -> bool:
        """Whether pairs of rounds share more clients than they would by chance."""
        rates = np.array([len(present) / size for present, size in self._rounds])
        population = max(size for _, size in self._rounds)
        expected = population * (rates.sum() ** 2 - rates @ rates) / 2
        repeats = sum(count * (count - 1) for count in seen.values()) / 2
        return bool(repeats - expected > UNEVEN * (1 - rates.mean()) * expected**0.5)

    def state(self) -> dict[str, Any]:
        return {"rounds": list(self._rounds)}

    def restore(self, state: dict[str, Any]) -> None:
        self._rounds.extend(state["rounds"])
