"""Splits a CSV file into a header and cells."""

import csv
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import limits
from fedcouple.tasks.task import listed, plain

_SEPARATORS = "\t;|,"  # where several fit, a comma is the likeliest to be part of a value
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 10, 4096  # csv.Sniffer takes quadratic time over quotes
_TITLE_LINES = 20  # how far down the header may be
_SPARE_COLUMNS = 100  # how far a row may run past the header before pandas refuses it
_CHUNK_CELLS = 2**18  # held as Python strings at a time
_TEXT = np.dtypes.StringDType()


@dataclass(frozen=True, eq=False)
class Sheet:
    separator: str
    header: list[str]
    cells: np.ndarray  # strings without surrounding space, rows × columns
    lines: np.ndarray  # the line that each row starts on


def read_sheet(file: Path, label: str, separator: str | None) -> Sheet:
    """The rows under the header, without blank ones and repeats of the header."""
    limits.within(limits.MAX_CSV_BYTES, file.stat().st_size, "bytes", file)
    try:
        with file.open(encoding="utf-8-sig") as text:
            first, separator, header = _find_header(file, text, label, separator)
            # The cells that each line would have if quotes meant nothing. The header's line is the first.
            widths = np.fromiter((line.count(separator) + 1 for line in _from_line(text, first)), np.int32)
            width = min(int(widths.max()), len(header) + _SPARE_COLUMNS)
            limits.within(limits.MAX_CSV_CELLS, len(header) * (len(widths) - 1), "cells", file)
            cells, spans = _parse(_from_line(text, first), separator, width, len(widths))
    except UnicodeDecodeError as error:
        raise FedcoupleError(f'{file}: not UTF-8 text ({error.reason}); save it as "CSV UTF-8"') from error
    except pd.errors.ParserError as error:
        cause = re.sub(r"line (\d+)", lambda found: f"line {first - 1 + int(found[1])}", str(error).strip())
        if opened := re.search(r"inside string starting at row (\d+)", cause):
            cause = f"a quote on or after line {first + int(opened[1])} is never closed"
        raise FedcoupleError(f"{file}: {cause}") from error
    starts = np.cumsum(spans) - spans
    sheet = Sheet(separator, header, cells, first + starts)
    filled = (cells != "").any(axis=1)
    _check_quotes(file, sheet, widths, spans)
    _check_widths(file, sheet, widths[starts], filled & (spans == 1))
    kept = filled & (cells != cells[0]).any(axis=1)
    if not kept.any():
        raise FedcoupleError(f"{file}: there are no rows under the header on line {first}")
    rows = slice(1, None) if kept[1:].all() else kept  # a slice spares a copy of every cell
    return Sheet(separator, header, cells[rows, : len(header)], sheet.lines[rows])


def _find_header(file: Path, text: TextIO, label: str, given: str | None) -> tuple[int, str, list[str]]:
    """The number, the separator and the names of the first line that names the label column."""
    lines, widest = list(itertools.islice(text, _TITLE_LINES + _SNIFFED_LINES)), list[str]()
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    for at, line in enumerate(lines[:_TITLE_LINES]):
        if "\0" in line[:4]:
            raise FedcoupleError(f'{file}: not UTF-8 text (it has zero bytes); save it as "CSV UTF-8"')
        # Rows settle what a header leaves open, unless they are uneven.
        for sample in ("".join(lines[at : at + _SNIFFED_LINES]), line):
            with suppress(csv.Error):
                separator = given or sniffer.sniff(sample[:_SNIFFED_CHARACTERS], _SEPARATORS).delimiter
                reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
                names = [name.strip() for name in next(reader)]
                if sum(map(bool, names)) > 1 and plain(label) in map(plain, names):
                    return at + 1, separator, names
                widest = max(widest, names, key=len)
    if not "".join(lines).strip():
        raise FedcoupleError(f"{file}: the file is empty")
    raise FedcoupleError(
        f"{file}: no header names the column {label!r}; set data.label, or else data.separator. "
        f"The columns seem to be {listed(repr(name[:40]) for name in widest or lines[:1])}"
    )


def _from_line(text: TextIO, number: int) -> TextIO:
    text.seek(0)
    for _ in range(number - 1):
        text.readline()
    return text


def _parse(text: TextIO, separator: str, width: int, lines: int) -> tuple[np.ndarray, np.ndarray]:
    """Every row's cells, and how many lines it takes up."""
    cells, spans, rows = np.empty((lines, width), _TEXT), np.ones(lines, np.int64), 0
    for frame in pd.read_csv(
        text,
        sep=separator,
        header=None,
        names=range(width),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=_CHUNK_CELLS // width + 1,
    ):
        chunk, at = frame.to_numpy().astype(_TEXT), slice(rows, rows + len(frame))
        cells[at], rows = np.strings.strip(chunk), at.stop
        spans[at] += np.strings.count(chunk, "\n").sum(axis=1)
    return cells[:rows], spans[:rows]


def _check_quotes(file: Path, sheet: Sheet, widths: np.ndarray, spans: np.ndarray) -> None:
    """Two stray quotes are valid CSV: one cell that holds all the rows between them."""
    for row in np.flatnonzero(spans > 1):
        line, span = sheet.lines[row], spans[row]
        inside = widths[line - sheet.lines[0] :][:span]
        if min(inside[0], inside[-1]) >= widths[0] == np.median(inside[inside > 1]):
            raise FedcoupleError(
                f"{file}, line {line}: a stray quote joins the rows up to line {line + span - 1} into one; "
                'remove it, or write it as "" inside a quoted cell'
            )


def _check_widths(file: Path, sheet: Sheet, widths: np.ndarray, one_line: np.ndarray) -> None:
    """pandas pads a short row in silence, which would move its values into other columns."""
    named = max(column for column, name in enumerate(sheet.header) if name) + 1
    wrong = (sheet.cells[:, named:] != "").any(axis=1)
    padded = one_line & (sheet.cells[:, named - 1] == "")
    quoted = np.strings.count(sheet.cells[padded], sheet.separator).sum(axis=1)
    wrong[padded] |= widths[padded] - quoted < named
    if wrong.any():
        row = int(wrong.argmax())
        count = widths[row] - np.strings.count(sheet.cells[row], sheet.separator).sum()
        raise FedcoupleError(
            f"{file}, line {sheet.lines[row]}: {count} cells, but the header names {named}. "
            f"Is it a note, or is there a stray quote or an unquoted {sheet.separator!r} in a value?"
        )
