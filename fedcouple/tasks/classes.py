"""Gives the labels in a user's files their indices, the same at every site."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedcouple.config import Config
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.tasks import limits
from fedcouple.tasks.task import Schema, Vocabulary, listed, plain, visible

Place = Callable[[int], str]  # where an example is, for messages: its file, and its line or row

MEASURED = 'for measurements, set data.task = "regression"'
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
    return tuple(map(visible, sorted({_canonical(label) for label in set(labels)}, key=_order)))


def check_spelling(labels: Sequence[str], place: Place, advice: str) -> None:
    """In typed text, "Cat" beside "cat" may be a slip or may be meant."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        first = spellings.setdefault(plain(label).rstrip("."), label)
        if _canonical(first) != _canonical(label):
            raise FedcoupleError(
                f"{place(labels.index(label))}: {label!r} differs from {first!r} only in case, "
                f"spacing or a full stop; spell them alike, or {advice} if they are different things"
            )


def check_classes(classes: Sequence[str], examples: int, where: object) -> None:
    limits.within(limits.MAX_CLASSES, len(classes), "classes", where)
    if len(classes) < 2:
        raise FedcoupleError(
            f"{where}: training needs at least two classes; found {listed(classes) or 'none'}"
        )
    if examples > 20 and len(classes) > examples / 2:
        raise FedcoupleError(
            f"{where}: {examples:,} examples have {len(classes):,} different labels. "
            f"Labels must be classes, not measurements or identifiers; {MEASURED}"
        )


def checked_columns(values: np.ndarray, task: str, place: Place) -> np.ndarray:
    """The labels of a multi-label task or a regression, in the type that `Examples` holds."""
    regression = task == "regression"
    fine = (np.isfinite(values) if regression else np.isin(values, (0, 1))).all(axis=1)
    if not fine.all():
        raise FedcoupleError(
            f"{place(int(fine.argmin()))}: a label is not {'finite' if regression else '0 or 1'}"
        )
    return values.astype(np.float64 if regression else np.uint8)


def lookup(labels: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Each label's index among the known names, or -1."""
    vocabulary = Vocabulary(known)
    found = {}
    for label in set(labels):
        spellings = (vocabulary.find(visible(text)) for text in (label, _canonical(label)))
        found[label] = next((index for index in spellings if index is not None), -1)
    return np.fromiter(map(found.__getitem__, labels), np.int64, len(labels))


def unknown(place: str, what: str, name: str, known: Sequence[str]) -> FedcoupleError:
    return FedcoupleError(f"{place}: unknown {what} {name!r}; the task has {listed(known)}")


def indices(labels: Sequence[str], known: Sequence[str], place: Place) -> np.ndarray:
    found = lookup(labels, known)
    if (found < 0).any():
        row = int(found.argmin())
        raise unknown(place(row), "class", labels[row], known)
    return found


def check_references(config: Config, schema: Schema, attacks: bool) -> None:
    """Refuses a number in the settings that is one class's label and another's index."""
    if schema.task == "regression":
        return
    given = {"data.missing-classes": config.data.missing_classes}
    given["strategy.source"] = [config.strategy.options.get("source", "")]
    for key in ("source", "target"):
        if attacks and key in config.attack.model_fields_set:
            given[f"attack.{key}"] = getattr(config.attack, key)
    problems = [
        f'{key}: {ref} is the label of one class and the index of another; write "{ref}" or "{other}", '
        f"in quotes, as in --set '{key}=\"{ref}\"'"
        for key, references in given.items()
        for ref in references
        if str(ref) in schema.classes and (other := schema.classes[schema.class_index(ref)]) != str(ref)
    ]
    if problems:
        raise SettingsError(problems)
