"""Keeps a client from buying influence by being available more often than the others."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import bdtrc

WINDOWS = 7, 14, 30  # rounds: the short ones see a sudden rush, which a long fair past would hide
UNEVEN = 4.5  # σ by which repeat visits must exceed those of uniform sampling before anyone is capped
LEVEL, LONE_LEVEL = 0.05, 1e-6  # for one client's count, with and without that

_Round = tuple[list[str], int]  # who took part, and how many could have


class Participation:
    def __init__(self) -> None:
        self._rounds: deque[_Round] = deque(maxlen=max(WINDOWS))

    def factors(self, clients: Sequence[str], population: int, lone_level: float = LONE_LEVEL) -> np.ndarray:
        """Count this round. A client seen more than chance explains gets the weight of its fair share."""
        self._rounds.append((list(clients), max(population, len(clients))))
        rounds = list(self._rounds)
        return np.min([_factors(clients, rounds[-window:], lone_level) for window in WINDOWS], axis=0)

    def state(self) -> dict[str, Any]:
        return {"rounds": list(self._rounds)}

    def restore(self, state: dict[str, Any]) -> None:
        self._rounds.extend(state["rounds"])


def _factors(clients: Sequence[str], rounds: Sequence[_Round], lone_level: float) -> np.ndarray:
    if all(len(present) == size for present, size in rounds):
        return np.ones(len(clients))
    seen = Counter(client for present, _ in rounds for client in present)
    counts = np.array([seen[client] for client in clients])
    rates = np.array([len(present) / size for present, size in rounds])

    # Sampling is uneven if pairs of rounds share more clients than they would by chance.
    expected = max(size for _, size in rounds) * (rates.sum() ** 2 - rates @ rates) / 2
    repeats = sum(count * (count - 1) for count in seen.values()) / 2
    level = LEVEL if repeats - expected > UNEVEN * (1 - rates.mean()) * expected**0.5 else lone_level
    return np.where(bdtrc(counts - 1, len(rounds), min(rates.mean(), 1.0)) < level, rates.sum() / counts, 1.0)
