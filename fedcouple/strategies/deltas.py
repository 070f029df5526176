"""Notices clients that send deltas where models are expected, which would leave the filter blind."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedcouple.defence.layout import Arrays
from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.updates import Updates
from fedcouple.defence.verdicts import Outcome
from fedcouple.errors import FedcoupleError

SAMPLED_VALUES = 256  # of each array


def _sample(arrays: Arrays, names: list[str]) -> np.ndarray:
    return np.concatenate([arrays[name].ravel()[:SAMPLED_VALUES] for name in names], dtype=np.float64)


@dataclass(frozen=True)
class SmallReply:
    """A typical reply that was far smaller than the model: a delta, or a model that has shrunk.

    The next model that the app sends tells which. It lies near a model, and nowhere near a delta.
    """

    shapes: dict[str, tuple[int, ...]]
    model: np.ndarray
    reply: np.ndarray

    @classmethod
    def find(cls, updates: Updates, result: RoundResult) -> Self | None:
        row, names = int(np.argsort(updates.norms)[len(updates) // 2]), list(updates.layout.spans)
        # Poison that the filter held back would also leave the model where it was.
        if 2 * sum(verdict.outcome is Outcome.ACCEPTED for verdict in result.verdicts) <= len(updates):
            return None
        model, reply = _sample(updates.base, names), _sample(updates.models[row], names)
        if 4 * (reply @ reply) >= model @ model or result.verdicts[row].outcome.kept_out:
            return None
        return cls({name: updates.layout.shapes[name] for name in names}, model, reply)

    def check(self, following: Arrays) -> None:
        if any(name not in following or following[name].shape != s for name, s in self.shapes.items()):
            return
        values = _sample(following, list(self.shapes))
        if 0 < 2 * np.linalg.norm(values - self.model) < np.linalg.norm(values - self.reply):
            raise FedcoupleError(
                "The clients seem to send deltas or gradients, not models, so the filter cannot see poison. "
                "If each sends its trained model minus the one it received, pass clients_send='deltas'. "
                "If they do send models, pass clients_send='models'."
            )
