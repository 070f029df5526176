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

from fedcouple.errors import FedcoupleError

_ALIASES = {"car": "automobile", "t-shirt": "t-shirt/top", "t-shirt top": "t-shirt/top"}
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PRECISION = 1e-4  # the rounding, as a share of a feature's range, that goes unnoticed

Kind = Literal["number", "date", "category"]


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: np.ndarray  # uint8 N×C×H×W for images, otherwise float32
    labels: np.ndarray  # int64 indices into the schema's classes

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Examples":
        return Examples(np.asarray(self.inputs[rows]), np.asarray(self.labels[rows]))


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

    classes: tuple[str, ...]
    shape: tuple[int, ...]  # of one example
    # One value, or one for each entry of an example's first axis: a channel or a feature.
    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    pixels: bool = False  # whether the inputs are uint8 images
    label: str | None = None  # a table's label column
    columns: tuple[Column, ...] = ()  # its other columns, in the order of the features
    origin: tuple[float, ...] = (0.0,)  # of arrays, laid out like `offset`; see `origin_of`
    bits: int | None = None  # how many of 16-bit image files' bits are in use

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return TypeAdapter(cls).validate_json(text)

    def features(self, inputs: np.ndarray) -> np.ndarray:
        """A new float32 array of the inputs, scaled for the model."""
        along_first_axis = (-1,) + (1,) * (len(self.shape) - 1)
        features = np.array(inputs, dtype=np.float32, order="C")
        if any(self.offset):
            features -= np.array(self.offset, np.float32).reshape(along_first_axis)
        features /= np.array(self.scale, np.float32).reshape(along_first_axis)
        return features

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
    axes = (0, *range(2, inputs.ndim))
    chunks = np.array_split(inputs, math.ceil(inputs.size / 2**20))  # bounds the float64 copies
    count = inputs.size // inputs.shape[1]
    mean = inputs.mean(axis=axes, dtype=np.float64, keepdims=True)
    deviation = np.sqrt(sum(np.square(chunk - mean).sum(axis=axes) for chunk in chunks) / count)
    rounding = np.finfo(np.float32).tiny + 1e-9 * np.abs(mean.ravel())
    scale = np.where(deviation > rounding, deviation, 1.0)  # a constant column is only centred
    return dataclasses.replace(schema, offset=tuple(mean.ravel().tolist()), scale=tuple(scale.tolist()))
