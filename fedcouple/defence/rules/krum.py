"""Krum and Multi-Krum (Blanchard et al., 2017)."""

import numpy as np

from fedcouple.defence.options import Count, Natural, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares


def krum_scores(squared_distances: np.ndarray, neighbours: int) -> np.ndarray:
    """Each update's summed squared distance to its nearest `neighbours` others."""
    return np.sort(squared_distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1)


class KrumRule(Rule):
    """Averages the `select` updates that lie closest to their K − f − 2 nearest neighbours."""

    @checked
    def __init__(self, *, num_malicious_nodes: Natural = 0, num_nodes_to_select: Count = 1) -> None:
        self.malicious = num_malicious_nodes
        self.select = num_nodes_to_select

    def check_seats(self, seats: int) -> None:
        if seats - self.malicious - 2 < 1:
            raise ValueError(
                f"Krum needs K − f − 2 ≥ 1: with num_malicious_nodes={self.malicious}, "
                f"at least {self.malicious + 3} updates a round, not {seats}"
            )

    def aggregate(self, round_: Round) -> Aggregate:
        count = len(round_.updates)
        try:
            self.check_seats(count)
        except ValueError as too_few:
            return Aggregate(np.zeros(count), reason=str(too_few))
        scores = krum_scores(round_.updates.squared_distances(), count - self.malicious - 2)
        chosen = np.zeros(count)
        chosen[np.argsort(scores, kind="stable")[: self.select]] = 1
        void = count < 2 * self.malicious + 3
        return Aggregate(
            shares(chosen * round_.weights),
            reason=f"not among the {self.select} with the lowest Krum score",
            notice=f"Krum's guarantee is void: it needs K ≥ 2f + 3, and K={count}, f={self.malicious}."
            * void,
        )
