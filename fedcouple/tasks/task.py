"""What a learning task is made of, whichever files it came from."""

import dataclasses
import json
import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from fedcouple.errors import FedcoupleError

_ALIASES = {"car": "automobile", "t-shirt": "t-shirt/top", "t-shirt top": "t-shirt/top"}
_NAMES_SHOWN = 100


@dataclass(frozen=True, eq=False)
class Examples:
    inputs: np.ndarray  # uint8 N×C×H×W for images, otherwise float32
    labels: np.ndarray  # int64 indices into the schema's classes

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Examples":
        return Examples(np.asarray(self.inputs[rows]), np.asarray(self.labels[rows]))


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
    columns: tuple[str, ...] = ()  # its other columns, in the order of the features
    categories: tuple[tuple[str, ...], ...] = ()  # each column's values; none for a numeric column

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
        if isinstance(ref, str):
            index = Vocabulary(self.classes).find(ref)
        else:
            index = int(ref) if 0 <= ref < len(self.classes) else None
        if index is None:
            known = listed(f"{index} = {name}" for index, name in enumerate(self.classes))
            raise FedcoupleError(f"there is no class {ref!r}; the classes are {known}")
        return index


@dataclass(frozen=True, eq=False)
class Task:
    schema: Schema
    train: Examples
    test: Examples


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


def listed(names: Iterable[str]) -> str:
    """Names for a message, cut short where there are very many."""
    names = list(names)
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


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
