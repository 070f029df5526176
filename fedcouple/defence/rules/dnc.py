"""Divide and Conquer (Shejwalkar and Houmansadr, 2021)."""

import numpy as np

from fedcouple.defence.options import Count, Natural, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, assumed_malicious, shares
from fedcouple.defence.rules.geometry import sampled_parameters


def outlier_scores(rows: np.ndarray) -> np.ndarray:
    """Each centred row's squared projection on the top right singular vector."""
    centred = rows - rows.mean(axis=0, dtype=np.float64)
    values, vectors = np.linalg.eigh(centred @ centred.T)
    return np.asarray(values[-1] * vectors[:, -1] ** 2)


class DnCRule(Rule):
    """Drops the f updates that lie furthest along the direction in which updates differ most.

    That is done `draws` times, each on `coordinates` random parameters. The step is the mean of the
    updates that no draw dropped. f is `num_malicious_nodes`: by default the largest minority of a round.
    """

    @checked
    def __init__(
        self, *, num_malicious_nodes: Natural | None = None, coordinates: Count = 10_000, draws: Count = 1
    ) -> None:
        self.malicious, self.coordinates, self.draws = num_malicious_nodes, coordinates, draws

    def check_seats(self, seats: int) -> None:
        if self.malicious is not None and seats <= self.malicious:
            raise ValueError(f"DnC with num_malicious_nodes={self.malicious} keeps none of {seats} updates")

    def aggregate(self, round_: Round) -> Aggregate:
        count = len(round_.updates)
        malicious, kept = assumed_malicious(self.malicious, count), np.ones(count, bool)
        for _ in range(self.draws):
            scores = outlier_scores(sampled_parameters(round_.updates, self.coordinates, round_.rng))
            kept[np.argsort(-scores, kind="stable")[:malicious]] = False
        return Aggregate(shares(kept), reason=f"among the {malicious} furthest along the top singular vector")
