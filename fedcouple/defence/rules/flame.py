"""FLAME (Nguyen et al., 2022)."""

from typing import Literal

import numpy as np

from fedcouple.defence.options import NonNegative, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import clips, cosines, parameter_products, parameters_of, rescaled_step

MIN_DISTANCE = 1e-14  # HDBSCAN takes reciprocals, and anything smaller is rounding


def majority_cluster(distances: np.ndarray) -> np.ndarray:
    """A mask of the one cluster that holds more than half of the points."""
    from sklearn.cluster import HDBSCAN  # slow to import, and most runs never need it

    if len(distances) < 3:
        return np.ones(len(distances), bool)
    hdbscan = HDBSCAN(
        min_cluster_size=len(distances) // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    symmetric = np.maximum((distances + distances.T) / 2, MIN_DISTANCE)
    np.fill_diagonal(symmetric, 0)
    return np.asarray(hdbscan.fit_predict(symmetric) >= 0)


class FlameRule(Rule):
    """Keeps the majority cluster by cosine distance, clips it to the median norm S, and adds noise.

    step = mean over the cluster of min(1, S / ‖Δ_k‖) Δ_k, plus N(0, λ²S²), where λ is `noise_factor`.
    `compare` says whose angles are clustered: the clients' models, as published, or their updates.
    """

    makes_step = True

    @checked
    def __init__(
        self, *, noise_factor: NonNegative = 0.001, compare: Literal["models", "updates"] = "models"
    ) -> None:
        self.noise_factor = noise_factor
        self.compare = compare

    def aggregate(self, round_: Round) -> Aggregate:
        updates = round_.updates
        products = parameter_products(updates, updates.base)
        compared, with_base = products[:-1, :-1], products[-1, :-1]
        lengths = np.sqrt(np.diag(compared))
        if self.compare == "models":
            compared = compared + with_base + with_base[:, None] + products[-1, -1]
        admitted = majority_cluster(1 - cosines(compared))
        bound = float(np.median(lengths))
        coefficients = shares(admitted) * clips(lengths, bound)
        step = rescaled_step(updates, coefficients)
        for name in parameters_of(updates.layout):
            values = step[updates.layout.spans[name]]
            values += self.noise_factor * bound * round_.rng.standard_normal(len(values), dtype=step.dtype)
        reason = (
            "outside the majority cluster by cosine distance" if bound else "clipped to a median norm of 0"
        )
        return Aggregate(coefficients, reason=reason, step=step)
