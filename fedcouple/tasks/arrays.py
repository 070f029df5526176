"""Reads arrays: those in an .npz file, or those that a user's function returns."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcouple import plugins
from fedcouple.config import ONE_LABEL, Data
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, limits
from fedcouple.tasks.task import Examples, Schema, listed, origin_of, visible

_INPUTS = ("x", "inputs", "images", "features", "data")
_LABELS = ("y", "labels", "target", "targets")
_CLASSES = ("classes", "class_names", "target_names")
_KEYS = "x and y, or x_train, y_train, x_test and y_test"
_CHANNELS = (1, 3, 4)


class Arrays:
    """Inputs and their labels."""

    def __init__(
        self, where: str, data: Data, inputs: np.ndarray, labels: np.ndarray, names: list[str] | None
    ) -> None:
        self.where, self.names, self._integers = where, names, data.inputs == "integers"
        self.notes: list[str] = []
        self.inputs = self._model_layout(inputs)
        self.labels = (
            self._label_names(labels) if data.task in ONE_LABEL else self._columns(labels, data.task)
        )
        if len(self.inputs) != len(self.labels):
            raise FedcoupleError(f"{where}: {len(self.inputs):,} inputs have {len(self.labels):,} labels")

    def schema(self) -> Schema:
        if isinstance(self.labels, np.ndarray):
            names = tuple(map(visible, self.names or map(str, range(self.labels.shape[1]))))
        else:
            names = tuple(map(visible, self.names)) if self.names else classes.ordered(self.labels)
            classes.check_classes(names, 0 if self.names else len(self.labels), self.where)
        exact = self._integers or self.inputs.dtype in (np.uint8, np.float32)  # so nothing is left to lose
        origin = (0.0,) if exact else tuple(origin_of(self.inputs).tolist())
        return Schema(names, self.inputs.shape[1:], pixels=self.inputs.dtype == np.uint8, origin=origin)

    def examples(self, schema: Schema) -> Examples:
        if schema.columns:
            raise FedcoupleError(f"{self.where}: the task's columns have names, so it needs a CSV file")
        found = _described(self.inputs.shape[1:], self.inputs.dtype == np.uint8)
        expected = _described(schema.shape, schema.pixels)
        if found != expected:
            raise FedcoupleError(f"{self.where}: its examples are {found}, but the task's are {expected}")
        inputs = self.inputs
        if any(schema.origin):
            inputs = inputs - np.reshape(schema.origin, (-1,) + (1,) * (inputs.ndim - 2))
        inputs = np.ascontiguousarray(inputs, None if schema.pixels or schema.integers else np.float32)
        if not isinstance(self.labels, np.ndarray):
            return Examples(inputs, classes.indices(self.labels, schema.classes, self._place))
        if (width := self.labels.shape[1]) != len(schema.classes):
            raise FedcoupleError(f"{self.where}: its labels have {width} columns, not {len(schema.classes)}")
        order = classes.indices(schema.classes, self.names or schema.classes, lambda _: self.where)
        return Examples(inputs, self.labels[:, order])

    def _place(self, row: int) -> str:
        return f"{self.where}, row {row}"

    def _model_layout(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
            raise FedcoupleError(
                f"{self.where}: the inputs must be numbers, a row for each example, "
                f"not {inputs.dtype} of shape {inputs.shape}"
            )
        if self._integers:
            if inputs.dtype.kind == "f":
                raise FedcoupleError(f'{self.where}: data.inputs is "integers", but they are {inputs.dtype}')
            limits.within(limits.MAX_DECODED_BYTES, 8 * inputs.size, "decoded bytes", self.where)
            return inputs.astype(np.int64)[:, None] if inputs.ndim == 1 else inputs.astype(np.int64)
        if inputs.ndim in (1, 3):
            inputs = inputs[:, None]
        elif inputs.ndim == 4 and inputs.shape[3] in _CHANNELS and inputs.shape[1] not in _CHANNELS[:2]:
            inputs = inputs.transpose(0, 3, 1, 2)
        if inputs.ndim == 4 and inputs.dtype.kind in "iu" and 0 <= inputs.min() <= inputs.max() <= 255:
            return np.ascontiguousarray(inputs, np.uint8)
        limits.within(limits.MAX_DECODED_BYTES, 4 * inputs.size, "decoded bytes", self.where)
        with np.errstate(over="ignore"):
            narrow = np.ascontiguousarray(inputs, np.float32)
        finite = np.isfinite(narrow.reshape(len(inputs), -1)).all(axis=1)
        if not finite.all():
            raise FedcoupleError(
                f"{self._place(int(finite.argmin()))}: an input is NaN, infinite or too large"
            )
        # `examples` narrows wide values once they are centred.
        return inputs if inputs.itemsize > 2 else narrow

    def _columns(self, labels: np.ndarray, task: str) -> np.ndarray:
        """A column for each of a multi-label task's labels, or for each of a regression's targets."""
        labels = labels[:, None] if labels.ndim == 1 else labels
        if labels.dtype.kind not in "biuf" or labels.ndim != 2 or not labels.size:
            raise FedcoupleError(
                f"{self.where}: a {task} task needs a row of numbers for each example, "
                f"not {labels.dtype} of shape {labels.shape}"
            )
        return classes.checked_columns(labels, task, self._place)

    def _label_names(self, labels: np.ndarray) -> list[str]:
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        numeric = labels.dtype.kind in "biuf"
        if labels.ndim == 2 and numeric and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
        if labels.ndim != 1:
            raise FedcoupleError(
                f"{self.where}: labels of shape {labels.shape} are neither a list nor one-hot; "
                'for several of them an example, set data.task to "multi-label" or "regression"'
            )
        if not numeric:
            return _texts(labels)
        whole = np.isfinite(labels) & (labels == np.floor(labels))
        if self.names:
            whole &= (labels >= 0) & (labels < len(self.names))
        if not whole.all():
            row = int(whole.argmin())
            expected = f"an index into its {len(self.names)} classes" if self.names else "a whole number"
            raise FedcoupleError(
                f"{self._place(row)}: the label {labels[row]} is not {expected}; {classes.MEASURED}"
            )
        return [self.names[int(label)] if self.names else str(int(label)) for label in labels.tolist()]


def read_npz(file: Path, data: Data) -> list[Arrays]:
    try:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        limits.within(limits.MAX_DECODED_BYTES, unpacked, "unpacked bytes", file)
        with np.load(file, allow_pickle=False) as arrays:
            return _splits(arrays, str(file), data)
    except zipfile.BadZipFile as error:
        raise FedcoupleError(f"{file}: not an .npz file, or cut short: {error}") from error


def call(data: Data, path: Path | None) -> list[Arrays]:
    """The arrays from a user's function: a pair `(x, y)`, or a mapping with the keys of an .npz file."""
    name = data.name
    function = plugins.load(name)
    try:
        result = function(path)
    except Exception as error:
        raise FedcoupleError(
            f"data.name: calling {name}(path) raised {type(error).__name__}: {error}"
        ) from error
    if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[0], tuple):
        result = {"x": result[0], "y": result[1]}
    if not isinstance(result, Mapping):
        raise FedcoupleError(
            f"data.name: {name} must return (x, y) or a dict with {_KEYS}, not this {type(result).__name__}"
        )
    return _splits(result, name, data)


def _splits(arrays: Mapping[str, Any], where: str, data: Data) -> list[Arrays]:
    """The training arrays, then the test arrays if there are any."""
    keys = {str(key).lower(): key for key in arrays}

    def find(stems: tuple[str, ...], split: str = "") -> np.ndarray | None:
        spellings = [key.strip("_") for stem in stems for key in (f"{stem}_{split}", f"{split}_{stem}")]
        key = next((keys[spelling] for spelling in spellings if spelling in keys), None)
        try:
            return None if key is None else np.asarray(arrays[key])
        except Exception as error:  # from a damaged archive, or from whatever a user's object does
            cause = "it holds Python objects" if "allow_pickle" in str(error) else error
            raise FedcoupleError(
                f"{where}: {key!r} is not an array of numbers or strings: {cause}"
            ) from error

    def pair(split: str) -> Arrays | None:
        inputs, labels = find(_INPUTS, split), find(_LABELS, split)
        if inputs is None and labels is None:
            return None
        if inputs is None or labels is None:
            raise unrecognised
        return Arrays(f"{where} ({split})" if split else where, data, inputs, labels, names)

    unrecognised = FedcoupleError(f"{where}: expected the arrays {_KEYS}; found {listed(keys) or 'none'}")
    given = find(_CLASSES)
    names = None if given is None else _texts(given.ravel())
    if names and len(set(names)) < len(names):
        raise FedcoupleError(f"{where}: its list of classes holds a name twice")
    found = [split for split in (pair("train") or pair(""), pair("test") or pair("val")) if split]
    if not found:
        raise unrecognised
    return found


def _texts(values: np.ndarray) -> list[str]:
    return [
        (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
        for value in values.tolist()
    ]


def _described(shape: tuple[int, ...], pixels: bool) -> str:
    return f"{'8-bit images' if pixels else 'numbers'} of shape {shape}"
