"""Reads numbers as spreadsheets write them: with either decimal mark, grouped thousands or a unit."""

import re

import numpy as np
import pandas as pd

_SWAP_MARKS = str.maketrans(".,", ",.")
_GROUP_MARK = "[, \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'’]"
_SYMBOLS = "$€£¥₹%"
_NUMERAL = re.compile(
    rf"(?P<lead>[-+−(]?)\s*(?P<before>[A-Z]{{0,2}}[{_SYMBOLS}]|USD|EUR|GBP|CHF|)\s*(?P<sign>[-+−(]?)"
    rf"(?=\.?\d)(?P<digits>(\d*|[1-9]\d{{0,2}}({_GROUP_MARK}\d{{3}})+)(\.\d*)?([eE][+-]?\d+)?)"
    rf"\s*(?P<after>[{_SYMBOLS}]|°?[^\W\d_]+(/[^\W\d_]+)?|)(?P<trail>[-)]?)"
)
_SIGNS = {"": 1, "+": 1, "-": -1, "−": -1, "()": -1}


def read(text: str, mark: str) -> tuple[float, str] | None:
    """The number and its unit, if the text is a number under that decimal mark."""
    found = _NUMERAL.fullmatch(text if mark == "." else text.translate(_SWAP_MARKS))
    sign = _SIGNS.get(found["lead"] + found["sign"] + found["trail"]) if found else None
    # Ledgers write 3.00- for a debit, but 3- is a grade.
    if not found or sign is None or (found["trail"] == "-" and "." not in found["digits"]):
        return None
    return sign * float(re.sub(_GROUP_MARK, "", found["digits"])), found["before"] + found["after"]


def readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that makes the text a number."""
    return {mark: number[0] for mark in ".," if (number := read(text, mark))}


def is_word(unit: str) -> bool:
    return bool(unit) and unit[-1] not in _SYMBOLS


def parse(texts: np.ndarray, mark: str, unit: str = "") -> np.ndarray:
    """Float64 values, NaN for each text that is not a number in that unit."""
    units = (unit,) if unit == "%" else (unit, "")  # beside 50%, a bare 0.5 could be either
    values = np.full(len(texts), np.nan)
    if "" in units:
        pointed = (
            texts.astype(object, copy=False)
            if mark == "."
            else [text.translate(_SWAP_MARKS) for text in texts]
        )
        values[:] = pd.to_numeric(pointed, errors="coerce")
    for at in np.flatnonzero(np.isnan(values)):
        if (number := read(texts[at], mark)) and number[1] in units:
            values[at] = number[0]
    return values
