"""The cells of one column of a table, as numbers, dates or category names."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd

from fedcouple.config import Data
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import dates, numerals
from fedcouple.tasks.classes import Place
from fedcouple.tasks.task import Kind, plain

LABEL_GAPS = frozenset({"?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
# Among labels these could be classes; among numbers they cannot be values.
GAPS = LABEL_GAPS | {"", "-", "--", "–", "—", ".", "n.a.", "nat", "none", "missing", "unknown"}
GAPS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_SAMPLE = 200  # different values that decide a column's kind
_LARGEST = float(np.finfo(np.float32).max)


def is_gap(text: str, data: Data) -> bool:
    name = plain(text)
    return name in GAPS or name in map(plain, data.gaps)


def mostly_numbers(texts: np.ndarray, data: Data) -> bool:
    """Under either decimal mark."""
    sample = [text for text in texts[:: len(texts) // _SAMPLE + 1].tolist() if not is_gap(text, data)]
    return 2 * sum(bool(numerals.readings(text)) for text in sample) >= len(sample)


def _measurements(texts: np.ndarray) -> np.ndarray | None:
    """The values, if nearly all of them differ and each is a number with nothing around it."""
    sample = texts[:: len(texts) // _SAMPLE + 1]
    if len(sample) > _SAMPLE / 2 and len(set(sample)) > 0.9 * len(sample):
        with suppress(ValueError):
            values = texts.astype(np.float64)
            if np.isfinite(values).all() and "_" not in "".join(texts.tolist()):  # NumPy takes 2026_01
                return values
    return None


class Cells:
    """Each different text is read once. `numeric` is false where the column is known not to be numbers."""

    def __init__(
        self,
        name: str,
        texts: np.ndarray,
        place: Place,
        data: Data,
        mark: str,
        declared: Kind | None,
        numeric: bool,
    ) -> None:
        self.name, self.place, self.data = name, place, data
        self.mark = mark  # the file's decimal mark
        self.declared = declared  # the kind that the settings give the column
        self._values: dict[tuple[Kind, str], np.ndarray] = {}
        self._plain = _measurements(texts) if numeric and mark == "." else None
        if self._plain is None:
            self.codes, self.texts = pd.factorize(texts.astype(object))
        else:  # finding the equal ones would take longer than reading them all
            self.codes, self.texts = np.arange(len(texts)), texts
        self.counts = np.bincount(self.codes)

    def place_of(self, text: int) -> str:
        """Where one of `texts` first occurs."""
        return self.place(int((self.codes == text).argmax()))

    @cached_property
    def sample(self) -> np.ndarray:
        """Positions in `texts`, spread over the column and without gaps."""
        spread = range(0, len(self.texts), len(self.texts) // _SAMPLE + 1)
        return np.array([at for at in spread if not is_gap(self.texts[at], self.data)], np.int64)

    def values(self, kind: Kind, unit: str) -> np.ndarray:
        """A number or a date for each row, NaN for a gap."""
        if (kind, unit) not in self._values:
            self._values[kind, unit] = (self._days() if kind == "date" else self._numbers(unit))[self.codes]
        return self._values[kind, unit]

    def _numbers(self, unit: str) -> np.ndarray:
        mark = self.mark
        values = numerals.parse(self.texts, mark, unit) if self._plain is None or unit else self._plain

        def fault(text: str) -> str:
            if set(numerals.readings(text)) == set(".,") - {mark}:
                return f"does not use the file's decimal mark, {mark!r}; correct it"
            return (
                f"is not a number{f' in {unit}' if unit else ''}; correct it or add it to data.gaps, or add "
                "the column to data.categories, data.ignore or data.numbers (which takes all text for gaps)"
            )

        if self.declared != "number":
            self._refuse(np.isnan(values), fault)
        huge = np.abs(values) > _LARGEST
        self._refuse(huge, lambda _: "is too large; correct it or add it to data.gaps")
        codes = numerals.parse(np.array(self.data.gaps, object), mark, unit)  # -999 is -999.0 too
        return np.where(huge | np.isin(values, codes), np.nan, values)

    def _days(self) -> np.ndarray:
        readings = list(dates.readings(self.texts, self.data.date_order).values())
        fewest = min(np.isnan(days).sum() for days in readings)
        days, *others = (days for days in readings if np.isnan(days).sum() == fewest)
        for other in others:
            self._refuse(
                (days != other) & ~(np.isnan(days) & np.isnan(other)),
                lambda _: 'can be read in several ways; set data.date-order to "dmy", "mdy" or "ymd"',
            )
        self._refuse(
            np.isnan(days),
            lambda _: (
                "is not a date like the others; correct it, add it to data.gaps, "
                "or add the column to data.categories or data.ignore"
            ),
        )
        return np.where(pd.Index(self.texts).isin(self.data.gaps), np.nan, days)

    def _refuse(self, suspect: np.ndarray, fault: Callable[[str], str]) -> None:
        for at in np.flatnonzero(suspect).tolist():
            text = self.texts[at]
            if not is_gap(text, self.data):
                raise FedcoupleError(f"{self.place_of(at)}: {text[:40]!r} {fault(text)}")
