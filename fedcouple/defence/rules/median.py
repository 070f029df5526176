"""The coordinate-wise median and trimmed mean (Yin et al., 2018)."""

from typing import Annotated

from pydantic import Field

from fedcouple.defence.options import checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule
from fedcouple.defence.rules.ranks import central, mean_of_run, trimmed


class MedianRule(Rule):
    """step_j = median_k Δ_kj. Every update counts the same."""

    makes_step = True

    @checked
    def __init__(self) -> None:
        pass

    def aggregate(self, round_: Round) -> Aggregate:
        step, parts = mean_of_run(round_.updates, central)
        return Aggregate(parts, reason="the median in no coordinate", step=step)


class TrimmedMeanRule(Rule):
    """step_j = the mean of Δ_kj without the ⌊βK⌋ largest and ⌊βK⌋ smallest. Every update counts the same."""

    makes_step = True

    @checked
    def __init__(self, *, beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2) -> None:
        self.beta = beta

    def aggregate(self, round_: Round) -> Aggregate:
        cut = int(self.beta * len(round_.updates))
        step, parts = mean_of_run(round_.updates, lambda ordered: trimmed(ordered, cut))
        notice = "" if cut else f"The trimmed mean trims nothing: β={self.beta}, K={len(round_.updates)}."
        return Aggregate(parts, reason="trimmed in every coordinate", step=step, notice=notice)
