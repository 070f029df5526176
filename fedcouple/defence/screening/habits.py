"""What each client's trusted updates have looked like."""

from typing import Any, NamedTuple

import numpy as np

from fedcouple.defence.evidence import SKETCH_WIDTH, Evidence

RAISED = 0.05  # of an update's largest change to a bias
RARE = 0.03  # of all clients


class Habit(NamedTuple):
    """Past ALL_PAIRS_UP_TO classes, only the sketch is kept."""

    sketch: np.ndarray  # the last
    rise: np.ndarray  # the last
    raised: np.ndarray  # the classes that it has ever raised, and so presumably holds


def compared_rise(evidence: Evidence) -> np.ndarray:
    return evidence.rise if evidence.shortlist.shape[1] == evidence.classes else evidence.rise[:, :0]


class Habits:
    def __init__(self) -> None:
        self._habits: dict[str, Habit] = {}

    def recall(self, evidence: Evidence) -> Habit:
        """The habits of a round's clients, stacked. A newcomer's sketch and rise are NaN."""
        classes = compared_rise(evidence).shape[1]
        unknown = np.full(SKETCH_WIDTH + classes, np.nan, np.float32)
        newcomer = Habit(unknown[:SKETCH_WIDTH], unknown[SKETCH_WIDTH:], np.zeros(classes, bool))
        habits = [self._habits.get(client, newcomer) for client in evidence.clients]
        return Habit(*map(np.array, zip(*habits, strict=True)))

    def rare_classes(self, own: Habit) -> np.ndarray:
        """For each of some clients and each class, whether hardly any other client holds it."""
        holders = np.sum([habit.raised for habit in self._habits.values()], axis=0)
        return holders - own.raised.astype(int) < RARE * len(self._habits)

    def remember(self, evidence: Evidence, own: Habit, trusted: np.ndarray) -> None:
        rise = compared_rise(evidence)
        raised = own.raised | (rise > RAISED * np.abs(rise).max(axis=1, keepdims=True, initial=0))
        for row in np.flatnonzero(trusted):
            parts = (part[row].copy() for part in (evidence.sketch, rise, raised))
            self._habits[evidence.clients[row]] = Habit(*parts)

    def state(self) -> dict[str, Any]:
        parts = [np.array(part) for part in zip(*self._habits.values(), strict=True)]
        return {"clients": list(self._habits), "parts": parts}

    def restore(self, state: dict[str, Any]) -> None:
        habits = (Habit(*parts) for parts in zip(*state["parts"], strict=True))
        self._habits = dict(zip(state["clients"], habits, strict=True))
