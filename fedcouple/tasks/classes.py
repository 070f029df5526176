"""Gives the labels in a user's files their indices, the same at every site."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import limits
from fedcouple.tasks.task import Vocabulary, listed, plain

Place = Callable[[int], str]  # where an example is, for messages: its file, and its line or row

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?")


def _canonical(label: str) -> str:
    """Spreadsheets turn 1 into 1.0 and 01 into 1, and macOS splits accents from their letters."""
    whole = _WHOLE_NUMBER.fullmatch(label)
    return str(int(whole[1])) if whole else unicodedata.normalize("NFC", label)


def _order(name: str) -> tuple[bool, int, str, str]:
    whole = _WHOLE_NUMBER.fullmatch(name)
    return (not whole, int(whole[1]) if whole else 0, plain(name), name)


def ordered(labels: Iterable[str]) -> tuple[str, ...]:
    """The distinct names: whole numbers by value, then the others alphabetically."""
    return tuple(sorted({_canonical(label) for label in set(labels)}, key=_order))


def distinct(labels: Sequence[str], place: Place) -> tuple[str, ...]:
    """As `ordered`, for typed text, where "Cat" beside "cat" may be a slip or may be meant."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        first = spellings.setdefault(plain(label).rstrip("."), label)
        if _canonical(first) != _canonical(label):
            raise FedcoupleError(
                f"{place(labels.index(label))}: {label!r} differs from {first!r} only in case, "
                "spacing or a full stop; spell them alike, or rename one if they are different things"
            )
    return ordered(spellings.values())


def check_classes(classes: Sequence[str], examples: int, where: object) -> None:
    limits.within(limits.MAX_CLASSES, len(classes), "classes", where)
    if len(classes) < 2:
        raise FedcoupleError(
            f"{where}: training needs at least two classes; found {listed(classes) or 'none'}"
        )
    if examples > 20 and len(classes) > examples / 2:
        raise FedcoupleError(
            f"{where}: {examples:,} examples have {len(classes):,} different labels. "
            "Labels must be classes, not measurements or identifiers"
        )


def indices(labels: Sequence[str], known: Sequence[str], place: Place, kind: str = "class") -> np.ndarray:
    vocabulary = Vocabulary(known)
    found = {}
    for label in dict.fromkeys(labels):
        index = vocabulary.find(label)
        found[label] = vocabulary.find(_canonical(label)) if index is None else index
        if found[label] is None:
            raise FedcoupleError(
                f"{place(labels.index(label))}: unknown {kind} {label!r}; the task has {listed(known)}"
            )
    return np.fromiter(map(found.__getitem__, labels), np.int64, len(labels))
