"""The pairs of classes that a round's updates are scored on."""

from functools import lru_cache

import numpy as np

from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.signals.scores import Flip


@lru_cache(maxsize=4)
def _layout(listed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first, second = np.triu_indices(listed, k=1)
    columns = np.zeros((listed, listed), int)
    columns[np.r_[first, second], np.r_[second, first]] = range(2 * len(first))
    return first, second, columns


class Pairs:
    """Arrays by pair have a column for each pair. Arrays by flip have them twice: forward, then backward."""

    def __init__(self, evidence: Evidence) -> None:
        self._shortlist, self._names = evidence.shortlist, evidence.shortlist.tolist()
        self.listed = evidence.shortlist.shape[1]
        self.whole = self.listed == evidence.classes  # a shortlist names other classes in each update
        self._first, self._second, self._columns = _layout(self.listed)

    def flip(self, row: int, column: int) -> Flip:
        backward, pair = divmod(column, len(self._first))
        one, other = self._names[row][self._first[pair]], self._names[row][self._second[pair]]
        return (other, one) if backward else (one, other)

    def column(self, row: int, flip: Flip) -> int | None:
        if self.whole:
            return int(self._columns[flip])
        names = self._names[row]
        return int(self._columns[tuple(map(names.index, flip))]) if set(flip) <= set(names) else None

    def of(self, matrices: np.ndarray) -> np.ndarray:
        """Symmetric matrices, by pair."""
        return matrices[:, self._first, self._second]

    def ends(self, by_class: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of each pair's two classes. `by_class` has a row for each update, or is one row."""
        if not self.whole:
            by_class = np.take_along_axis(np.atleast_2d(by_class), self._shortlist, axis=1)
        return by_class[..., self._first], by_class[..., self._second]

    def directed(self, by_class: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By flip: the values of the source and of the target."""
        one, other = self.ends(by_class)
        return np.concatenate([one, other], axis=-1), np.concatenate([other, one], axis=-1)

    def both(self, by_class: np.ndarray) -> np.ndarray:
        """By flip: whether a flag holds for the source and for the target."""
        return np.logical_and(*self.directed(by_class))

    def gap(self, by_class: np.ndarray) -> np.ndarray:
        one, other = self.ends(by_class)
        return other - one

    def elsewhere(self, strength: np.ndarray, flips: int) -> np.ndarray:
        """Each update's greatest strength among the classes that its strongest few pairs leave untouched."""
        for _ in range(flips):
            top = strength.argmax(axis=1)
            touched = np.zeros((len(top), self.listed), bool)
            touched[np.arange(len(top)), [self._first[top], self._second[top]]] = True
            strength = np.where(touched[:, self._first] | touched[:, self._second], 0, strength)
        return strength.max(axis=1, keepdims=True)
