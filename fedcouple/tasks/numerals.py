"""Reads numbers as spreadsheets write them, with either decimal mark and grouped thousands."""

import re

import numpy as np

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'’"
_GROUP_MARKS = {".": f",{_SPACES}", ",": f".{_SPACES}"}
_PATTERNS = {
    mark: re.compile(
        rf"[+−-]?(?=[{mark}]?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}})+)([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, groups in _GROUP_MARKS.items()
}
_TO_PYTHON = {
    mark: str.maketrans({mark: ".", "−": "-", **dict.fromkeys(groups)})
    for mark, groups in _GROUP_MARKS.items()
}
_QUANTITY = re.compile(r"\d[.,:]\d|\d[/-]\d+[/-]\d|[$€£¥]\s*-?\d|\d\s*[%$€£¥]|^\(\d+\)$")


def readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that makes the text a number."""
    return {
        mark: float(text.translate(_TO_PYTHON[mark]))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }


def is_quantity(text: str) -> bool:
    """Whether this is a number, a price, a date or the like, and so not a category's name."""
    return bool(readings(text) or _QUANTITY.search(text))


def parse(texts: np.ndarray, mark: str) -> np.ndarray:
    """The float32 values of an array of strings, not finite for those that are not usable numbers."""
    values = _parse_ungrouped(texts, mark)
    if values is None:
        values = np.array([readings(text).get(mark, np.nan) for text in texts.tolist()])
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _parse_ungrouped(texts: np.ndarray, mark: str) -> np.ndarray | None:
    """The usual case, at NumPy's speed."""
    if mark == ",":
        if (np.strings.find(texts, ".") >= 0).any():
            return None
        texts = np.strings.replace(texts, ",", ".")
    try:
        return texts.astype(np.float64)
    except ValueError:
        return None
