"""Turns the columns of a CSV file into features and labels."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fedcouple.config import ONE_LABEL, Data
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, columns, limits, numerals
from fedcouple.tasks.cells import GAPS, LABEL_GAPS, Cells, mostly_numbers
from fedcouple.tasks.csvfile import read_sheet
from fedcouple.tasks.task import Column, Examples, Kind, Schema, Vocabulary, counted, listed, plain, visible

DEFAULT_LABEL = "label"
_TRUTHS = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
_NAMES_SHOWN = 12  # of columns that were read alike


def _declared_kinds(data: Data) -> dict[str, Kind]:
    lists: dict[Kind, list[str]] = {"number": data.numbers, "date": data.dates, "category": data.categories}
    kinds: dict[str, Kind] = {}
    for kind, names in lists.items():
        for name in names:
            if kinds.setdefault(plain(name), kind) != kind:
                raise FedcoupleError(
                    f"put {name!r} in only one of data.numbers, data.dates and data.categories"
                )
    return kinds


class Table:
    def __init__(self, file: Path, data: Data) -> None:
        self.where = file
        self._labels = data.label if isinstance(data.label, list) else [data.label or DEFAULT_LABEL]
        self._label, self._data = self._labels[0], data
        if data.task in ONE_LABEL and len(self._labels) > 1:
            raise FedcoupleError('several columns in data.label need data.task "multi-label" or "regression"')
        self._sheet = read_sheet(file, self._label, data.separator)
        self._header = Vocabulary(self._sheet.header)
        for name, count in Counter(filter(None, self._sheet.header)).items():
            if count > 1:
                raise FedcoupleError(f"{file}: two columns are named {name!r}")
        self._declared = _declared_kinds(data)
        self._read_as: dict[str, list[str]] = defaultdict(list)  # the columns that were read in each way
        self._remarks: list[str] = []
        self._encoded: dict[Column, np.ndarray] = {}
        self._drop_unlabelled_rows()

    @property
    def notes(self) -> list[str]:
        """How the file was read, for the user to check."""
        ways = [f"{listed(names, _NAMES_SHOWN)}: {how}" for how, names in self._read_as.items()]
        title = f"Read {counted(len(self._sheet.lines), 'row')} of {self.where}"
        return [title, *(f"  {line}" for line in (*ways, *self._remarks))]

    def _classes(self) -> tuple[str, ...]:
        labels, place = self._column(self._label).tolist(), partial(self._place, self._label)
        classes.check_spelling(labels, place, "rename one")
        names = classes.ordered(labels)
        classes.check_classes(names, len(labels), f"{self.where}, column {self._label!r}")
        self._read_as[f"the classes {listed(names, _NAMES_SHOWN)}"].append(self._label)
        # A row of totals or a typing slip would become a class.
        if lone := [label for label, count in Counter(labels).items() if count == 1]:
            line = self._line(labels.index(lone[0]))
            self._remarks.append(f"Classes with one row only, from line {line}: {listed(map(repr, lone))}")
        return names

    def _label_column(self, name: str) -> np.ndarray:
        """One of a regression's targets, or of a multi-label task's labels."""
        cells, task = self._cells(name), self._data.task
        self._read_as["targets" if task == "regression" else "labels"].append(name)
        if task == "regression":
            values = cells.values("number", columns.unit_of(cells))
        else:
            texts = np.array([_TRUTHS.get(plain(text), text) for text in cells.texts], object)
            values = numerals.parse(texts, cells.mark)[cells.codes]
        return classes.checked_columns(values[:, None], task, cells.place)

    def schema(self) -> Schema:
        names = self._classes() if self._data.task in ONE_LABEL else tuple(map(visible, self._labels))
        fitted, width, features = [], 0, self._feature_names()
        for name in features:
            cells = self._cells(name)
            column = columns.fit(cells, alone=len(features) == 1)
            if isinstance(column, str):
                self._read_as[f"left out as {column}"].append(name)
            else:
                fitted.append(column)
                width += column.width
                self._check_size(width)
                self._encoded[column] = self._encode(cells, column)  # while its cells are parsed
        if not fitted:
            advice = "to keep one, add it to data.numbers or data.categories"
            raise FedcoupleError(
                "\n".join([f"{self.where}: no column is left to learn from; {advice}", *self.notes[1:]])
            )
        return Schema(names, (width,), label=self._label, columns=tuple(fitted))

    def examples(self, schema: Schema) -> Examples:
        if not schema.columns:
            raise FedcoupleError(f"{self.where} is a table, but the task's examples have no named columns")
        if schema.has_one_label:
            place = partial(self._place, self._label)
            labels = classes.indices(self._column(self._label).tolist(), schema.classes, place)
        else:
            labels = np.hstack([self._label_column(name) for name in self._labels])
        self._check_size(schema.shape[0])
        blocks = [
            self._encoded.pop(column)
            if column in self._encoded
            else self._encode(self._cells(column.name, column.kind), column)
            for column in schema.columns
        ]
        return Examples(np.hstack(blocks), labels)

    def _check_size(self, width: int) -> None:
        limits.within(
            limits.MAX_DECODED_BYTES, 4 * len(self._sheet.lines) * width, "decoded bytes", self.where
        )

    def _encode(self, cells: Cells, column: Column) -> np.ndarray:
        features, how = columns.encode(cells, column)
        self._read_as[how].append(column.name)
        return features.astype(np.float32, copy=False)

    def _line(self, row: int) -> int:
        return int(self._sheet.lines[row])

    def _place(self, column: str, row: int) -> str:
        return f"{self.where}, line {self._line(row)}, column {column!r}"

    def _position(self, name: str) -> int:
        position = self._header.find(name)
        if position is None:
            found = listed(filter(None, self._sheet.header))
            raise FedcoupleError(f"{self.where}: the column {name!r} is missing; the file has {found}")
        return position

    def _column(self, name: str) -> np.ndarray:
        return self._sheet.cells[:, self._position(name)]

    def _cells(self, name: str, kind: Kind | None = None) -> Cells:
        place, declared = partial(self._place, name), self._declared.get(plain(name))
        numeric = (kind or declared or "number") == "number"
        return Cells(name, self._column(name), place, self._data, self._mark, declared, numeric)

    def _drop_unlabelled_rows(self) -> None:
        as_spelled = not self._data.detect or self._declared.get(plain(self._label)) == "category"
        gaps = {"", *map(plain, self._data.gaps), *(() if as_spelled else LABEL_GAPS)}
        if self._data.task not in ONE_LABEL:
            gaps |= GAPS
        labels = [self._column(name).tolist() for name in self._labels]
        found = sorted(label for label in set().union(*labels) if plain(label) in gaps)
        absent = np.any([list(map(set(found).__contains__, column)) for column in labels], axis=0)
        if absent.all():
            raise FedcoupleError(f"{self.where}: no row has a label in the column {self._label!r}")
        if found:
            self._remarks.append(
                f"Left out {counted(absent.sum(), 'row')} with no label ({listed(map(repr, found))}), "
                f"from line {self._sheet.lines[absent.argmax()]}"
            )
            self._sheet = replace(
                self._sheet, cells=self._sheet.cells[~absent], lines=self._sheet.lines[~absent]
            )

    def _feature_names(self) -> list[str]:
        data = self._data
        for name in (*data.numbers, *data.dates, *data.categories):
            self._position(name)
        left_out = {self._position(name) for name in (*self._labels, *data.ignore)}
        names = []
        for position, name in enumerate(self._sheet.header):
            # pandas and R write their row numbers first, with no name.
            if not name and position and (self._sheet.cells[:, position] != "").any():
                raise FedcoupleError(f"{self.where}: column {position + 1} has values but no name")
            if name and name != "Unnamed: 0" and position not in left_out:
                names.append(name)
        return sorted(names, key=plain)  # so that the file's order of columns does not matter

    @cached_property
    def _mark(self) -> str:
        """The decimal mark: that of the numbers that can be read in only one way."""
        if self._data.decimal:
            return self._data.decimal
        names = () if self._data.task == "regression" else self._labels
        skipped = {"", *map(plain, (*names, *self._data.ignore, *self._data.categories))}
        proofs: dict[str, str] = {}
        doubt = None
        for name in (name for name in self._sheet.header if plain(name) not in skipped):
            column = self._column(name)
            joined = "".join(column.tolist())
            if not (("." in joined or "," in joined) and mostly_numbers(column, self._data)):
                continue
            for row, text in ((row, text) for row, text in enumerate(column) if "." in text or "," in text):
                readings = numerals.readings(text)
                if len(readings) == 1:
                    proofs.setdefault(min(readings), f"{self._place(name, row)} has {text!r}")
                    break
                if readings and not doubt and ("," in text or self._sheet.separator == ";"):
                    values = f"{readings['.']:g} or {readings[',']:g}"
                    doubt = f"{self._place(name, row)}: {text!r} could be {values}"
        if len(proofs) == 2:
            doubt = ", but ".join(proofs.values())
        if doubt and len(proofs) != 1:
            raise FedcoupleError(f'{doubt}; set data.decimal to "." or ","')
        return next(iter(proofs), ".")
