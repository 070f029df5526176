"""The rule that Wei and Liu study: drop the smaller of two clusters."""

from collections import deque
from typing import Any

import numpy as np

from fedcouple.coupling.clusters import project, two_means
from fedcouple.defence.options import Count, Natural, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.errors import FedcoupleError


class SmallerClusterRule(Rule):
    """PCA and KMeans on the source class's output row over a window of rounds.

    Without a source class it takes, in each round, the row that moved most over the window.
    """

    @checked
    def __init__(self, *, source: Natural | None = None, window: Count = 5) -> None:
        self.source = source
        self._window: deque[np.ndarray] = deque(maxlen=window)

    def aggregate(self, round_: Round) -> Aggregate:
        head = round_.head
        if head is None or (self.source or 0) >= head.classes:
            raise FedcoupleError(f"smaller-cluster needs an output layer with class {self.source or 0}.")
        rows = head.rows(round_.updates.array(head.weight))
        self._window.append(rows.copy() if self.source is None else rows[:, [self.source]])
        recent = np.concatenate(self._window)
        row = np.vecdot(recent, recent).sum(axis=0).argmax()
        clusters = two_means(project(recent[:, row]))[-len(rows) :]
        return Aggregate(shares(round_.weights * (clusters == 0)), reason="in the smaller cluster")

    def state(self) -> dict[str, Any]:
        return {"source": self.source, "window": list(self._window)}

    def restore(self, state: dict[str, Any]) -> None:
        if state["source"] == self.source:
            self._window.extend(state["window"])
