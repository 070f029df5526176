"""What an aggregation rule is, and the plainest one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcouple.defence.head import Head
from fedcouple.defence.options import checked
from fedcouple.defence.updates import Updates


@dataclass(frozen=True)
class Round:
    """All that a rule may know."""

    number: int
    updates: Updates
    weights: np.ndarray  # positive: the bounded example counts
    head: Head | None
    rng: np.random.Generator


@dataclass(frozen=True)
class Aggregate:
    coefficients: np.ndarray  # each update's part in the step; 0 drops it
    reason: str = ""  # why those with 0 were dropped
    step: np.ndarray | None = None  # only where the step is not Σ coefficient × update
    notice: str = ""  # logged once


class Rule(ABC):
    makes_step = False  # true where it gives `step`: updates are then bounded before it sees them

    @abstractmethod
    def aggregate(self, round_: Round) -> Aggregate: ...

    def check_seats(self, seats: int) -> None:  # noqa: B027
        """Raise a ValueError if the rule cannot work on rounds of this size."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold: JSON values and arrays, in any nesting."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Continue from `state()`."""


def shares(weights: np.ndarray) -> np.ndarray:
    """The weights scaled to sum to 1, or left at 0."""
    total = weights.sum()
    return weights / total if total > 0 else np.zeros(len(weights))


def assumed_malicious(given: int | None, count: int) -> int:
    """f among `count` updates: as given, or else the most that leaves an honest majority."""
    return (count - 1) // 2 if given is None else given


class Mean(Rule):
    """FedAvg."""

    @checked
    def __init__(self) -> None:
        pass

    def aggregate(self, round_: Round) -> Aggregate:
        return Aggregate(shares(round_.weights))
