"""What became of each update, and why."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np


class Outcome(StrEnum):
    ACCEPTED = "accepted"
    DOWN_WEIGHTED = "down-weighted"
    DROPPED = "dropped"
    BANNED = "banned"
    REJECTED = "rejected"  # missing or malformed, so never judged

    @property
    def kept_out(self) -> bool:
        return self not in (Outcome.ACCEPTED, Outcome.DOWN_WEIGHTED)


@dataclass(frozen=True)
class Verdict:
    """What became of one client's reply in one round."""

    client: str
    outcome: Outcome = Outcome.ACCEPTED
    reason: str = ""
    weight: float = 0.0  # the update's coefficient in the step, known once the round is aggregated
    flip: tuple[int, int] | None = None  # the source and target classes that it is accused of
    score: float | None = None  # the strength of this update's evidence, as a standard score
    factor: float = 1.0  # what the screen multiplies its number of examples by, unless it is kept out

    def weighed(self, factor: float, reason: str) -> Verdict:
        """With one more reason for less weight. A factor of 0 drops the update."""
        if self.outcome.kept_out:
            return self
        outcome = Outcome.DOWN_WEIGHTED if factor else Outcome.DROPPED
        reason = "; ".join(filter(None, [self.reason, reason]))
        return replace(self, outcome=outcome, reason=reason, factor=self.factor * float(factor))


def class_name(index: int, names: Sequence[str] | None) -> str:
    name = names[index] if names and index < len(names) else str(index)
    return f"class {name}" if name.isdigit() else name


def factors_of(verdicts: Iterable[Verdict]) -> np.ndarray:
    return np.array([verdict.factor for verdict in verdicts], float)
