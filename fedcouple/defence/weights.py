"""Bounds the weight that a claimed number of examples can buy."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

MAX_RATIO = 5.0
EARNING = 3.0  # the most that a client's bound grows by in a round
CLIENTS_REMEMBERED = 500


class WeightBound:
    """Caps each claim at a multiple of the median claim, with one vote a client however often it comes.

    More examples mean more steps, and so a longer update. A client whose updates bear its claim out earns
    a higher cap, round by round.
    """

    def __init__(self) -> None:
        self._claims: dict[str, float] = {}
        self._earned: dict[str, float] = {}  # multiples of the median claim

    @property
    def limit(self) -> float:
        return MAX_RATIO * statistics.median_low(self._claims.values() or [math.inf])

    def bound(
        self, clients: Sequence[str], claims: Sequence[float], norms: np.ndarray | None = None
    ) -> np.ndarray:
        for client, claim in zip(clients, claims, strict=True):
            self._claims.pop(client, None)
            self._claims[client] = claim
        self._claims = dict(list(self._claims.items())[-CLIENTS_REMEMBERED:])
        limit = self.limit
        weights, median = np.minimum(claims, limit), limit / MAX_RATIO
        if norms is None:
            return weights
        for row in np.flatnonzero(weights < claims).tolist():
            earned = self._earned.get(clients[row], MAX_RATIO)
            weights[row] = min(claims[row], earned * median)
            # A random walk's length grows with the root of its steps.
            shown = (norms[row] / max(statistics.median_low(norms), 1e-30)) ** 2
            self._earned[clients[row]] = float(
                min(max(shown, earned), EARNING * earned, claims[row] / median)
            )
        return weights

    def doubt(self, clients: Iterable[str]) -> None:
        """Take back what these clients have earned."""
        for client in clients:
            self._earned.pop(client, None)

    def state(self) -> dict[str, Any]:
        return {"claims": list(self._claims.items()), "earned": list(self._earned.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._claims, self._earned = dict(state["claims"]), dict(state.get("earned", ()))
