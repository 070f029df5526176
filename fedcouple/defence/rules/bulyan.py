"""Bulyan (El Mhamdi, Guerraoui and Rouault, 2018)."""

import numpy as np

from fedcouple.defence.options import Natural, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule
from fedcouple.defence.rules.krum import krum_scores
from fedcouple.defence.rules.ranks import central, mean_of_run


def repeated_krum(squared_distances: np.ndarray, malicious: int, count: int) -> np.ndarray:
    """A mask of `count` updates, each the winner of Krum among those not yet chosen."""
    chosen = np.zeros(len(squared_distances), bool)
    for _ in range(count):
        rest = np.flatnonzero(~chosen)
        scores = krum_scores(squared_distances[np.ix_(rest, rest)], max(len(rest) - malicious - 2, 1))
        chosen[rest[scores.argmin()]] = True
    return chosen


def nearest_to_median(ordered: np.ndarray, count: int) -> np.ndarray:
    """In each sorted column, the `count` values that lie closest to its median."""
    median = central(ordered).mean(axis=0)
    run = ordered[:count]
    for start in range(1, len(ordered) - count + 1):
        gains = ordered[start + count - 1] - median < median - ordered[start - 1]
        run = np.where(gains, ordered[start : start + count], run)
    return run


class BulyanRule(Rule):
    """Krum picks θ = K − 2f updates, one at a time. step_j = the mean of the θ − 2f nearest their median.

    f is `num_malicious_nodes`: by default the most that K ≥ 4f + 3 allows in each round.
    """

    makes_step = True

    @checked
    def __init__(self, *, num_malicious_nodes: Natural | None = None) -> None:
        self.malicious = num_malicious_nodes

    def check_seats(self, seats: int) -> None:
        if self.malicious is not None and seats < 4 * self.malicious + 3:
            raise ValueError(
                f"Bulyan needs K ≥ 4f + 3: with num_malicious_nodes={self.malicious}, "
                f"at least {4 * self.malicious + 3} updates a round, not {seats}"
            )

    def aggregate(self, round_: Round) -> Aggregate:
        updates, count = round_.updates, len(round_.updates)
        parts = np.zeros(count)
        try:
            self.check_seats(count)
        except ValueError as too_few:
            return Aggregate(parts, reason=str(too_few))
        malicious = max(count - 3, 0) // 4 if self.malicious is None else self.malicious
        chosen = repeated_krum(updates.squared_distances(), malicious, count - 2 * malicious)
        step, parts[chosen] = mean_of_run(
            updates.subset(chosen), lambda ordered: nearest_to_median(ordered, count - 4 * malicious)
        )
        return Aggregate(
            parts,
            reason=f"not among the {chosen.sum()} that Krum picked, or near their median in no coordinate",
            step=step,
            notice="" if malicious else f"Bulyan is a plain mean with f=0 (K={count}).",
        )
