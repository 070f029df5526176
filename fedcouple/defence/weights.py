"""Bounds the weight that a claimed number of examples can buy."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_RATIO = 5.0
CLIENTS_REMEMBERED = 500


class WeightBound:
    """Caps each claim at a multiple of the median claim, with one vote a client however often it comes."""

    def __init__(self) -> None:
        self._claims: dict[str, float] = {}

    @property
    def limit(self) -> float:
        return MAX_RATIO * statistics.median_low(self._claims.values() or [math.inf])

    def bound(self, clients: Sequence[str], claims: Sequence[float]) -> np.ndarray:
        for client, claim in zip(clients, claims, strict=True):
            self._claims.pop(client, None)
            self._claims[client] = claim
        self._claims = dict(list(self._claims.items())[-CLIENTS_REMEMBERED:])
        return np.minimum(claims, self.limit)

    def state(self) -> dict[str, Any]:
        return {"claims": list(self._claims.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._claims = dict(state["claims"])
