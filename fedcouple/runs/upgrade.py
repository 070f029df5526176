"""Evidence of version 0.2 or earlier, which does not say where the global model stood."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fedcouple.defence.evidence import Evidence


class Upgrade:
    """Adds up the recorded updates by their recorded weights. That gives the model's path from 0."""

    def __init__(self, lines: Callable[[], list[dict[str, Any]]]) -> None:
        self._lines = lines
        self._position: list[np.ndarray] = []

    @cached_property
    def _weights(self) -> dict[tuple[int, str], float]:
        return {(line["round"], u["client"]): u["weight"] for line in self._lines() for u in line["updates"]}

    def evidence(self, number: int, /, **fields: Any) -> Evidence:
        """Call it for the rounds in order."""
        if "model_sketch" in fields or not fields.keys() >= {"sketch", "rise", "clients"}:
            return Evidence(**fields)
        moves = fields["sketch"], fields["rise"]
        if [part.shape for part in self._position] != [move.shape[1:] for move in moves]:
            self._position = [np.zeros_like(move[0]) for move in moves]
        sketch, offsets = self._position
        weights = np.array([self._weights.get((number, client), 0) for client in fields["clients"]], "f")
        self._position = [sketch + weights @ moves[0], offsets + weights @ moves[1]]
        return Evidence(
            **fields, model_sketch=sketch, model_offsets=offsets, classifies=len(offsets) > 2, estimated=True
        )
