"""LFighter (Jebreel, Domingo-Ferrer, Sánchez and Blanco-Justicia, 2022), for IID and mildly skewed data."""

import numpy as np

from fedcouple.coupling.clusters import two_means
from fedcouple.defence.options import checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import cosines
from fedcouple.errors import FedcoupleError

MIN_UPDATES = 3  # two clusters of one cannot be told apart


def looseness(points: np.ndarray) -> float:
    """The sum, over a cluster's points, of each one's widest angle to another."""
    return float(np.arccos(cosines(points @ points.T).min(axis=1)).sum())


class LFighterRule(Rule):
    """Clusters the updates to the two output rows that moved most, and drops the tighter cluster.

    The rows are those with the largest Σ_k ‖Δ_kc‖. KMeans makes two clusters, and the one with the
    lower Σ_i max_j angle(i, j) goes, so being small and being dense both count against it. The rest
    are averaged as in FedAvg.
    """

    @checked
    def __init__(self) -> None:
        pass

    def aggregate(self, round_: Round) -> Aggregate:
        head = round_.head
        if head is None:
            raise FedcoupleError("lfighter needs an output layer; name its weight with output_layer.")
        rows = head.rows(round_.updates.array(head.weight))
        suspects = np.sort(np.argsort(-np.sqrt(np.vecdot(rows, rows)).sum(axis=0), kind="stable")[:2])
        points = rows[:, suspects].reshape(len(rows), -1).astype(np.float64)
        if len(points) < MIN_UPDATES or not (smaller := two_means(points) == 1).any():
            return Aggregate(shares(round_.weights))
        kept = smaller if looseness(points[smaller]) > looseness(points[~smaller]) else ~smaller
        return Aggregate(
            shares(round_.weights * kept),
            reason=f"in the smaller or denser cluster on classes {suspects[0]} and {suspects[1]}",
        )
