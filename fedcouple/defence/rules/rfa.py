"""Robust Federated Aggregation (Pillutla, Kakade and Harchaoui, 2022)."""

import numpy as np

from fedcouple.defence.options import Count, Positive, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import parameter_products


class RFARule(Rule):
    """The weighted geometric median, by `iterations` steps of the smoothed Weiszfeld algorithm.

    From the weighted mean v, each step takes the mean with the weights w_k / max(ν, ‖Δ_k − v‖).
    ν is `smoothing`.
    """

    @checked
    def __init__(self, *, iterations: Count = 3, smoothing: Positive = 1e-6) -> None:
        self.iterations, self.smoothing = iterations, smoothing

    def aggregate(self, round_: Round) -> Aggregate:
        products = parameter_products(round_.updates, round_.updates.base)[:-1, :-1]
        coefficients = shares(round_.weights)
        for _ in range(self.iterations):
            with_mean = products @ coefficients
            squares = np.diag(products) - 2 * with_mean + coefficients @ with_mean
            coefficients = shares(round_.weights / np.sqrt(np.maximum(squares, self.smoothing**2)))
        return Aggregate(coefficients)
