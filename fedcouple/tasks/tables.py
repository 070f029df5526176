"""Turns the columns of a CSV file into features and labels."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, limits, numerals
from fedcouple.tasks.csvfile import read_sheet
from fedcouple.tasks.task import Examples, Schema, Vocabulary, listed, plain

_log = logging.getLogger(__name__)

_SAMPLE = 200  # values that decide whether a column is numeric
_MISSING = frozenset({"", "?", "-", "n/a", "#n/a", "nan", "null", "na"})


class Table:
    def __init__(self, file: Path, label: str, ignore: Sequence[str], decimal: str | None) -> None:
        self.where = file
        self._label = label
        self._ignore = ignore
        self._decimal = decimal
        self._sheet = read_sheet(file, label)
        self._header = Vocabulary(self._sheet.header)
        seen = set()
        for name in filter(None, self._sheet.header):
            if name in seen:
                raise FedcoupleError(f"{file}: two columns are named {name!r}")
            seen.add(name)

    def schema(self) -> Schema:
        labels = self._labels()
        names = classes.distinct(labels, partial(self._place, self._label))
        classes.check_classes(names, len(labels), f"{self.where}, column {self._label!r}")
        self._warn_of_lone_labels(labels)
        columns = self._feature_columns()
        categories = tuple(map(self._categories, columns))
        width = sum(len(values) or 1 for values in categories)
        return Schema(names, (width,), label=self._label, columns=columns, categories=categories)

    def examples(self, schema: Schema) -> Examples:
        if not schema.columns:
            raise FedcoupleError(f"{self.where} is a table, but the task's examples have no named columns")
        labels = classes.indices(self._labels(), schema.classes, partial(self._place, self._label))
        limits.within(
            limits.MAX_DECODED_BYTES, 4 * len(labels) * schema.shape[0], "decoded bytes", self.where
        )
        columns = list(zip(schema.columns, schema.categories, strict=True))
        mark = self._decimal or self._decimal_mark([name for name, values in columns if not values])
        features = [
            self._one_hot(name, values) if values else self._numbers(name, mark) for name, values in columns
        ]
        return Examples(np.column_stack(features), labels)

    def _place(self, column: str, row: int) -> str:
        return f"{self.where}, line {self._sheet.lines[row]}, column {column!r}"

    def _position(self, name: str) -> int:
        position = self._header.find(name)
        if position is None:
            found = listed(filter(None, self._sheet.header))
            raise FedcoupleError(f"{self.where}: the column {name!r} is missing; the file has {found}")
        return position

    def _column(self, name: str) -> np.ndarray:
        return self._sheet.cells[:, self._position(name)]

    def _labels(self) -> list[str]:
        labels = self._column(self._label).tolist()
        if "" in labels:
            raise FedcoupleError(f"{self._place(self._label, labels.index(''))}: the label is empty")
        return labels

    def _warn_of_lone_labels(self, labels: list[str]) -> None:
        """A row of totals or a typing slip would become a class."""
        lone = [label for label, count in Counter(labels).items() if count == 1]
        if lone:
            place = self._place(self._label, labels.index(lone[0]))
            _log.warning(
                "%s: labels that only one row has become classes too: %s", place, listed(map(repr, lone))
            )

    def _feature_columns(self) -> tuple[str, ...]:
        left_out = {self._position(name) for name in (self._label, *self._ignore)}
        columns = []
        for position, name in enumerate(self._sheet.header):
            # pandas and R write their row numbers first, with no name.
            if not name and position and (self._sheet.cells[:, position] != "").any():
                raise FedcoupleError(f"{self.where}: column {position + 1} has values but no name")
            if name and name != "Unnamed: 0" and position not in left_out:
                columns.append(name)
        if not columns:
            raise FedcoupleError(f"{self.where}: no column is left to learn from")
        return tuple(sorted(columns, key=plain))  # so that the file's order of columns does not matter

    def _categories(self, name: str) -> tuple[str, ...]:
        """A text column's values; none for a numeric column."""
        column = self._column(name)
        sample = [
            text for text in column[:: len(column) // _SAMPLE + 1].tolist() if plain(text) not in _MISSING
        ]
        if 2 * sum(map(numerals.is_quantity, sample)) >= len(sample):
            return ()
        texts = column.tolist()
        count = len(set(texts))
        if count > min(limits.MAX_CATEGORIES, max(10, len(texts) / 2)):
            raise FedcoupleError(
                f"{self.where}: the column {name!r} has {count:,} different texts in {len(texts):,} rows, "
                f"such as {sample[0][:40]!r}: too many for categories. Add it to data.ignore"
            )
        return classes.distinct(texts, partial(self._place, name))

    def _one_hot(self, name: str, values: Sequence[str]) -> np.ndarray:
        found = classes.indices(self._column(name).tolist(), values, partial(self._place, name), "category")
        return np.eye(len(values), dtype=np.float32)[found]

    def _decimal_mark(self, numeric: Sequence[str]) -> str:
        """The mark of the first number that can be read in only one way."""
        doubt = None
        for name in numeric:
            column = self._column(name)
            marked = (np.strings.find(column, ".") >= 0) | (np.strings.find(column, ",") >= 0)
            for row in np.flatnonzero(marked).tolist():
                text = column[row]
                readings = numerals.readings(text)
                if len(readings) == 1:
                    return next(iter(readings))
                if readings and not doubt and ("," in text or self._sheet.delimiter == ";"):
                    doubt = (
                        f"{self._place(name, row)}: {text!r} could be {readings['.']:g} "
                        f'or {readings[","]:g}; set data.decimal to "." or ","'
                    )
        if doubt:
            raise FedcoupleError(doubt)
        return "."

    def _numbers(self, name: str, mark: str) -> np.ndarray:
        column = self._column(name)
        values = numerals.parse(column, mark)
        finite = np.isfinite(values)
        if finite.all():
            return values
        row = int(finite.argmin())
        text, readings = column[row], numerals.readings(column[row])
        if plain(text) in _MISSING:
            cause = "the value is missing; fill it in or remove the row"
        elif mark in readings:
            cause = f"{text[:40]!r} is too large; rescale the column"
        elif readings:
            cause = f"{text[:40]!r} does not use the file's decimal mark, {mark!r}; correct it"
        else:
            cause = f"{text[:40]!r} is not a plain number; correct it"
        raise FedcoupleError(f"{self._place(name, row)}: {cause}, or add the column to data.ignore")
