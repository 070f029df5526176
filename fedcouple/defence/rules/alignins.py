"""AlignIns (Xu, Zhang and Hu, 2025)."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedcouple.defence.options import Positive, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import (
    clips,
    cosines,
    parameter_columns,
    parameter_products,
    rescaled_step,
)

ROUNDING = 1e-6  # scores this close to their median are equal to it


def sign_agreement(rows: np.ndarray, share: float) -> np.ndarray:
    """The share of each row's largest values that have the sign of most rows."""
    majority = np.asarray(np.sign(sum(np.sign(row) for row in rows)))
    count = max(int(share * rows.shape[1]), 1)
    largest = (np.argpartition(np.abs(row), -count)[-count:] for row in rows)
    return np.array(
        [np.mean(np.sign(row[at]) == majority[at]) for row, at in zip(rows, largest, strict=True)]
    )


def near_median(scores: np.ndarray, radius: float) -> np.ndarray:
    return np.asarray(np.abs(scores - np.median(scores)) <= radius * scores.std() + ROUNDING)


class AlignInsRule(Rule):
    """Keeps the updates that are usual in two directions, clips them to their median norm, and averages.

    One score is the cosine with the global model. The other is the agreement with the round's majority
    sign, on the share `top` of an update's largest values. Both must lie within `radius` standard
    deviations of the round's median.
    """

    makes_step = True

    @checked
    def __init__(self, *, top: Annotated[float, Field(gt=0, le=1)] = 0.3, radius: Positive = 1.0) -> None:
        self.top, self.radius = top, radius

    def aggregate(self, round_: Round) -> Aggregate:
        updates = round_.updates
        products = parameter_products(updates, updates.base)
        kept = near_median(cosines(products)[-1, :-1], self.radius)
        kept &= near_median(sign_agreement(parameter_columns(updates), self.top), self.radius)
        lengths = np.sqrt(np.diag(products)[:-1])
        coefficients = shares(kept) * clips(lengths, np.median(lengths[kept]) if kept.any() else 0)
        return Aggregate(
            coefficients,
            reason="an unusual cosine with the global model, or unusual agreement with the majority's signs",
            step=rescaled_step(updates, coefficients),
        )
