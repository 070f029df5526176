"""Nearest-neighbour mixing (Allouah et al., 2023), in front of the trimmed mean."""

import numpy as np

from fedcouple.defence.options import Natural, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, assumed_malicious
from fedcouple.defence.rules.geometry import parameter_products
from fedcouple.defence.rules.ranks import mean_of_run, trimmed


def mixing_matrix(products: np.ndarray, neighbours: int) -> np.ndarray:
    """From inner products: each row averages the `neighbours` nearest to one update, itself included."""
    distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
    mixing = np.zeros_like(distances)
    np.put_along_axis(mixing, np.argsort(distances, axis=1, kind="stable")[:, :neighbours], 1, axis=1)
    return np.asarray(mixing / neighbours)


class NNMRule(Rule):
    """Replaces each update by the mean of its K − f nearest, then trims f from each end of each coordinate.

    f is `num_malicious_nodes`: by default the largest minority of a round.
    """

    makes_step = True

    @checked
    def __init__(self, *, num_malicious_nodes: Natural | None = None) -> None:
        self.malicious = num_malicious_nodes

    def check_seats(self, seats: int) -> None:
        if self.malicious is not None and seats <= 2 * self.malicious:
            raise ValueError(
                f"NNM needs K > 2f: with num_malicious_nodes={self.malicious}, "
                f"at least {2 * self.malicious + 1} updates a round, not {seats}"
            )

    def aggregate(self, round_: Round) -> Aggregate:
        updates, count = round_.updates, len(round_.updates)
        try:
            self.check_seats(count)
        except ValueError as too_few:
            return Aggregate(np.zeros(count), reason=str(too_few))
        malicious = assumed_malicious(self.malicious, count)
        mixing = mixing_matrix(parameter_products(updates, updates.base)[:-1, :-1], count - malicious)
        mixed = np.empty((count, updates.layout.size), updates.layout.dtype)
        for columns, block in updates.blocks():
            mixed[:, columns] = mixing.astype(block.dtype) @ block
        step, parts = mean_of_run(updates.with_matrix(mixed), lambda ordered: trimmed(ordered, malicious))
        return Aggregate(parts @ mixing, reason="in no mix of neighbours that the trimming left", step=step)
