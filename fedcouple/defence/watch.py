"""The λ-Coupling check that every strategy makes before it aggregates."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcouple.coupling.spectral import split
from fedcouple.defence.evidence import Evidence

WINDOW = 5  # rounds, as in the paper
LEVEL = 0.03
ROWS_CHECKED = 2


@dataclass(frozen=True)
class Coupling:
    """Whether the recent updates form two populations. That alone does not say which one is poison."""

    coupled: bool
    p_value: float
    share: float  # the smaller population's share: the estimate of λ
    explained: float  # how much of the variance along the top eigenvector lies between the two
    row: int | None  # the class whose output row shows it best; None for the update as a whole
    updates: int


class CouplingWatch:
    """Tests the whole updates, and the output rows that moved most, over the last few rounds."""

    def __init__(self) -> None:
        self._window: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=WINDOW)

    def check(self, evidence: Evidence) -> Coupling:
        rows = evidence.row_sketches
        self._window.append((evidence.sketch, rows, np.einsum("kcw,kcw->c", rows, rows)))
        sketches, row_sketches, energies = zip(*self._window, strict=True)
        views: dict[int | None, np.ndarray] = {
            int(row): np.concatenate([rows[:, row] for rows in row_sketches])
            for row in np.argsort(-np.sum(energies, axis=0))[:ROWS_CHECKED]
        }
        views[None] = np.concatenate(sketches)
        splits = {row: split(points) for row, points in views.items()}
        row = max(splits, key=lambda row: splits[row].explained)
        p_value = min(1.0, splits[row].p_value * len(splits))
        return Coupling(
            coupled=p_value <= LEVEL,
            p_value=p_value,
            share=splits[row].share,
            explained=splits[row].explained,
            row=row,
            updates=len(views[None]),
        )

    def state(self) -> dict[str, Any]:
        return {"window": [list(entry) for entry in self._window]}

    def restore(self, state: dict[str, Any]) -> None:
        self._window = deque(map(tuple, state["window"]), maxlen=WINDOW)
