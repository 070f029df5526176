"""What a learning task is made of, whichever files it came from."""

import dataclasses
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import TypeAdapter

from fedcouple.config import ONE_LABEL, TaskKind
from fedcouple.errors import FedcoupleError

_ALIASES = {"car": "automobile", "t-shirt": "t-shirt/top", "t-shirt top": "t-shirt/top"}
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PRECISION = 1e-4  # the rounding, as a share of a feature's range, that goes unnoticed

Kind = Literal["number", "date", "category"]


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: np.ndarray  # uint8 N×C×H×W for images, int64 for integers, otherwise float32
    # int64 indices into the schema's classes. Multi-label: uint8 N×classes. Regression: float64 N×targets.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> Examples:
        return Examples(np.asarray(self.inputs[rows]), np.asarray(self.labels[rows]))

    def strata(self) -> np.ndarray:
        """A group of like examples for each one: its class, its rarest label or its first target's decile."""
        labels = np.asarray(self.labels)
        if labels.ndim == 1:
            return labels
        if labels.dtype.kind == "f":
            return np.searchsorted(np.quantile(labels[:, 0], np.arange(1, 10) / 10), labels[:, 0])
        rarest_first = np.argsort(labels.sum(axis=0), stable=True)
        return np.where(labels.any(axis=1), labels[:, rarest_first].argmax(axis=1), labels.shape[1])


@dataclass(frozen=True)
class Column:
    """How a table's column becomes features."""

    name: str
    kind: Kind
    categories: tuple[str, ...] = ()  # one feature each
    unit: str = ""  # written beside the numbers
    fill: float = 0.0  # the value that a gap gets
    flagged: bool = False  # whether a second feature marks the gaps
    origin: float = 0.0  # see `origin_of`

    @property
    def width(self) -> int:
        return len(self.categories) or 1 + self.flagged


@dataclass(frozen=True)
class Schema:
    """What the server and every client must agree on."""

    classes: tuple[str, ...]  # or the names of a regression's targets
    shape: tuple[int, ...]  # of one example
    # One value, or one for each entry of an example's first axis: a channel or a feature.
    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    pixels: bool = False  # whether the inputs are uint8 images
    label: str | None = None  # a table's label column
    columns: tuple[Column, ...] = ()  # its other columns, in the order of the features
    origin: tuple[float, ...] = (0.0,)  # of arrays, laid out like `offset`; see `origin_of`
    bits: int | None = None  # how many of 16-bit image files' bits are in use
    task: TaskKind = "multi-class"
    integers: bool = False  # whether the model gets the inputs as they are, in int64
    target_offset: tuple[float, ...] = (0.0,)  # a regression learns (target − offset) / scale
    target_scale: tuple[float, ...] = (1.0,)

    @property
    def has_one_label(self) -> bool:
        return self.task in ONE_LABEL

    @property
    def outputs(self) -> int:
        """How many values a model gives for an example."""
        return 1 if self.task == "binary" else len(self.classes)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return TypeAdapter(cls).validate_json(text)

    def features(self, inputs: np.ndarray) -> np.ndarray:
        """A new array of the inputs as the model takes them."""
        if self.integers:
            return np.array(inputs, np.int64)
        along_first_axis = (-1,) + (1,) * (len(self.shape) - 1)
        features = np.array(inputs, dtype=np.float32, order="C")
        if any(self.offset):
            features -= np.array(self.offset, np.float32).reshape(along_first_axis)
        features /= np.array(self.scale, np.float32).reshape(along_first_axis)
        return features

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """The labels as the loss takes them: class indices, or else float32 with a column an output."""
        if self.task == "multi-class":
            return np.array(labels)
        return ((labels.reshape(len(labels), -1) - self.target_offset) / self.target_scale).astype(np.float32)

    def class_index(self, ref: int | str) -> int:
        """The index of a class that is given by its index or its name."""
        is_index = not isinstance(ref, str) and 0 <= ref < len(self.classes)
        index = int(ref) if is_index else Vocabulary(self.classes).find(visible(str(ref)))
        if index is None:
            known = listed(f"{index} = {name}" for index, name in enumerate(self.classes))
            raise FedcoupleError(f"there is no class {ref!r}; the classes are {known}")
        return index


@dataclass(frozen=True, eq=False)
class Task:
    schema: Schema
    train: Examples
    test: Examples
    notes: tuple[str, ...] = ()  # how the files were read, for the user to check


class Vocabulary:
    """Finds a name among known ones: as it is spelled if possible, else as `plain` spells it."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        self._plain: dict[str, int | None] = {}
        for index, name in enumerate(names):
            self._plain[plain(name)] = None if plain(name) in self._plain else index

    def find(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        key = plain(name)
        return self._plain.get(key if key in self._plain else _ALIASES.get(key, key))


def has_class(labels: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """Whether each example has one of these classes, alone or among its labels."""
    return np.isin(labels, classes) if labels.ndim == 1 else labels[:, list(classes)].sum(axis=1) > 0


def plain(name: str) -> str:
    """A name without the differences that people and file systems add: case, underscores, spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and obeys none."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def listed(names: Iterable[str], shown: int = 100) -> str:
    """Names for a message, cut short where there are very many."""
    names = list(names)
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return visible(", ".join(names[:shown])) + rest


def counted(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def origin_of(values: np.ndarray) -> np.ndarray:
    """What to subtract from each feature or channel before it is narrowed to float32.

    That is 0, except for values such as time stamps, which differ only in digits that float32 drops.
    """
    axes = (0, *range(2, values.ndim))
    sample = values[:: len(values) // 10_000 + 1].astype(np.float64)
    rounding = np.abs(sample.astype(np.float32) - sample).max(axis=axes)
    low, span = sample.min(axis=axes), np.ptp(sample, axis=axes)
    return np.where((span > 0) & (rounding > _PRECISION * span), low, 0.0)


def standardised(schema: Schema, inputs: np.ndarray) -> Schema:
    """The schema with the scaling that gives each channel or feature mean 0 and variance 1."""
    offset, scale = moments(inputs)
    return dataclasses.replace(schema, offset=offset, scale=scale)


def moments(values: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the deviation at each place of the second axis. That of a constant counts as 1."""
    axes = (0, *range(2, values.ndim))
    chunks = np.array_split(values, math.ceil(values.size / 2**20))  # bounds the float64 copies
    count = values.size // values.shape[1]
    mean = values.mean(axis=axes, dtype=np.float64, keepdims=True)
    deviation = np.sqrt(sum(np.square(chunk - mean).sum(axis=axes) for chunk in chunks) / count)
    rounding = np.finfo(np.float32).tiny + 1e-9 * np.abs(mean.ravel())
    return tuple(mean.ravel().tolist()), tuple(np.where(deviation > rounding, deviation, 1.0).tolist())
