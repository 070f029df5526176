"""SignGuard (Xu, Huang, Song and Lan, 2022)."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcouple.defence.options import NonNegative, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import (
    clips,
    parameter_count,
    parameter_products,
    rescaled_step,
    sampled_parameters,
)

MIN_BANDWIDTH = 1e-6  # for rounds in which each update has many exact copies


def sign_features(rows: np.ndarray) -> np.ndarray:
    """Each row's counts of positive, zero and negative values, as shares of the largest such count."""
    counts = np.stack([(rows > 0).sum(axis=1), (rows == 0).sum(axis=1), (rows < 0).sum(axis=1)], axis=1)
    return np.asarray(counts / np.maximum(counts.max(axis=0), 1))


def largest_cluster(points: np.ndarray) -> np.ndarray:
    """A mask, by Mean Shift. Its bandwidth is the mean distance within which a point has half of all."""
    from sklearn.cluster import MeanShift, estimate_bandwidth  # slow to import

    if len(points) < 4:  # half of them would be the point itself
        return np.ones(len(points), bool)
    bandwidth = max(estimate_bandwidth(points, quantile=0.5), MIN_BANDWIDTH)
    labels = MeanShift(bandwidth=bandwidth, cluster_all=False).fit_predict(points)
    return np.asarray(labels == np.bincount(labels[labels >= 0]).argmax())


class SignGuardRule(Rule):
    """Keeps the updates whose norm and whose counts of signs are both usual, and clips them to the median.

    A usual norm is from `lower` to `upper` times the median. Usual counts lie in the largest cluster,
    on a random share `coordinates` of the parameters.
    """

    makes_step = True

    @checked
    def __init__(
        self,
        *,
        lower: Annotated[NonNegative, Field(le=1)] = 0.1,
        upper: Annotated[float, Field(ge=1)] = 3.0,
        coordinates: Annotated[float, Field(gt=0, le=1)] = 0.1,
    ) -> None:
        self.lower, self.upper, self.coordinates = lower, upper, coordinates

    def aggregate(self, round_: Round) -> Aggregate:
        updates = round_.updates
        lengths = np.sqrt(np.diag(parameter_products(updates, updates.base))[:-1])
        median = float(np.median(lengths))
        count = math.ceil(self.coordinates * parameter_count(updates.layout))
        kept = largest_cluster(sign_features(sampled_parameters(updates, count, round_.rng)))
        kept &= (self.lower * median <= lengths) & (lengths <= self.upper * median)
        coefficients = shares(kept) * clips(lengths, median)
        return Aggregate(
            coefficients,
            reason="an unusual norm, or outside the largest cluster by counts of signs",
            step=rescaled_step(updates, coefficients),
        )
