"""What a signal reports."""

from dataclasses import dataclass

import numpy as np

Flip = tuple[int, int]  # source and target
Hypothesis = Flip | str
FLIPS = "flips"

SINGLE_HYPOTHESIS = 7  # one hypothesis has a seventh of the rate, since data changes raise it most easily


def signal_of(hypothesis: Hypothesis) -> str:
    """The name of the signal that scores it. A signal with one hypothesis calls it by its own name."""
    return hypothesis if isinstance(hypothesis, str) else FLIPS


@dataclass(frozen=True)
class Scores:
    """Standard scores, with a row for each update and a column for each hypothesis.

    suspicion: how far the update lies from honest ones, toward the hypothesis.
    proof: the part of that which a change of honest data does not produce.
    likeness: how far it lies that way from its peers. It counts only for a newcomer, and only on a
        hypothesis that other clients have raised, since a site may be merely different.
    direction: what changed in each update, as a vector that accomplices share.
    specific: whether a high score singles out this hypothesis from a change of data.
    diffuse: for each update, whether it changed all over, as it does on new data.
    """

    name: str
    suspicion: np.ndarray
    proof: np.ndarray
    likeness: np.ndarray
    direction: np.ndarray
    specific: bool
    diffuse: np.ndarray

    @property
    def searched(self) -> int:
        """How many hypotheses share the false-alarm rate."""
        return SINGLE_HYPOTHESIS

    def hypothesis(self, row: int, column: int) -> Hypothesis:
        return self.name

    def column(self, row: int, hypothesis: Hypothesis) -> int | None:
        """None where this update was not scored on the hypothesis."""
        return 0 if hypothesis == self.name else None
