"""Splits a CSV file into a header and cells."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import limits
from fedcouple.tasks.task import listed, plain

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how far down the header may be
_CHUNK_CELLS = 2**18  # held as Python strings at a time
_TEXT = np.dtypes.StringDType()


@dataclass(frozen=True, eq=False)
class Sheet:
    delimiter: str
    header: list[str]
    cells: np.ndarray  # strings without surrounding space, rows × columns
    lines: list[int]  # the line that each row starts on


def read_sheet(file: Path, label: str) -> Sheet:
    """The rows under the header, which is the first line that names the label column."""
    limits.within(limits.MAX_CSV_BYTES, file.stat().st_size, "bytes", file)
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            header_line, delimiter, header = _find_header(file, text, label)
            lines: list[int] = []
            rows = _rows(file, text, header_line, delimiter, header, lines)
            chunks = []
            while chunk := list(itertools.islice(rows, _CHUNK_CELLS // len(header) + 1)):
                limits.within(limits.MAX_CSV_CELLS, len(lines) * len(header), "cells", file)
                chunks.append(np.strings.strip(np.array(chunk, _TEXT)))
    except UnicodeDecodeError as error:
        raise FedcoupleError(f'{file}: not UTF-8 text ({error.reason}); save it as "CSV UTF-8"') from error
    if not chunks:
        raise FedcoupleError(f"{file}: there are no rows under the header on line {header_line}")
    return Sheet(delimiter, header, np.concatenate(chunks), lines)


def _find_header(file: Path, text: TextIO, label: str) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    for number, line in enumerate(itertools.islice(text, _TITLE_LINES), 1):
        splits = {delimiter: _split(file, number, line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [name.strip() for name in names]
            if sum(map(bool, names)) > 1 and plain(label) in map(plain, names):
                return number, delimiter, names
            widest = max(widest, names, key=len)
    if not widest:
        raise FedcoupleError(f"{file}: the file is empty")
    raise FedcoupleError(
        f"{file}: no header names the column {label!r}; set data.label to the column that holds the classes. "
        f"The columns seem to be {listed(repr(name[:40]) for name in widest)}"
    )


def _split(file: Path, number: int, line: str, delimiter: str) -> list[str]:
    if "\0" in line:
        raise FedcoupleError(f'{file}, line {number}: not UTF-8 text (a zero byte); save it as "CSV UTF-8"')
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # a long line is one oversized field under the wrong delimiter
        return []


def _rows(
    file: Path, text: TextIO, header_line: int, delimiter: str, header: list[str], lines: list[int]
) -> Iterator[list[str]]:
    """Rows as wide as the header, without blank ones and repeats of the header. Notes their `lines`."""
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    width = len(header)
    named = max(column for column, name in enumerate(header) if name) + 1
    start = header_line + 1
    try:
        for row in reader:
            line, start = start, header_line + reader.line_num + 1
            if row == header or not any(map(str.strip, row)):
                continue
            if len(row) < named or any(map(str.strip, row[named:])):
                raise FedcoupleError(
                    f"{file}, line {line}: {len(row)} cells, but the header names {named}. "
                    f"Is it a note, or is there a stray quote or an unquoted {delimiter!r} in a value?"
                )
            lines.append(line)
            yield row if len(row) == width else row[:named] + [""] * (width - named)
    except csv.Error as error:
        raise FedcoupleError(f"{file}, line {start}: {error}; is a quote left open?") from error
