"""Decides what kind a table's column is, and turns it into features."""

import re
from collections import Counter

import numpy as np

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import classes, dates, limits, numerals
from fedcouple.tasks.cells import Cells, is_gap
from fedcouple.tasks.task import Column, Kind, counted, origin_of

FEW = 12  # so few different numbers, mixed with text or followed by a word, are categories: 0, 1, 2, 3+
FLAGGED_SHARE = 0.05  # a flag for rarer gaps would be huge once it is standardised
_SERIAL_ROWS = 50  # fewer rows could be numbered by chance
_ID_NAME = re.compile(r"(?i:(^|[\W_]|patient|customer|user|subject)(id|uuid|mrn)$|^id[\W_])|[a-z]I[dD]$")
_SERIAL_NAME = re.compile(r"(^|[\W_])(no|nr|number|key|row)\.?$|^index$", re.IGNORECASE)


def fit(cells: Cells, alone: bool) -> Column | str:
    """How to read the column at every site, or else why it is left out. `alone`: it is the only one."""
    declared = cells.declared
    if not cells.data.detect and not declared:
        numeric = np.isfinite(numerals.parse(cells.texts, cells.mark)).all()
        declared = "number" if numeric else "category"
    if len(cells.texts) == 1 and not len(cells.sample):
        return "empty"
    unit = unit_of(cells)
    kind = declared or _detect(cells, unit)
    if kind == "category":
        if not declared and len(cells.texts) > max(10, len(cells.codes) / 2):
            return "identifiers or free text"
        return Column(cells.name, kind, _categories(cells, as_spelled=bool(declared)))
    unit = unit if kind == "number" else ""
    values = cells.values(kind, unit)
    gaps = np.isnan(values)
    if gaps.all():
        raise FedcoupleError(f"{cells.place(0)}: the column holds no {kind}; add it to data.ignore")
    if kind == "number" and not (declared or unit or alone) and _identifies(cells.name, values[~gaps]):
        return "identifiers"
    median = float(np.nanmedian(values))
    flagged, origin = bool(gaps.mean() >= FLAGGED_SHARE), origin_of(values[~gaps]).item()
    return Column(cells.name, kind, unit=unit, fill=median, flagged=flagged, origin=origin)


def encode(cells: Cells, column: Column) -> tuple[np.ndarray, str]:
    """The column's features, and how it was read."""
    if column.kind == "category":
        return _one_hot(cells, column)
    values = cells.values(column.kind, column.unit)[:, None]
    gaps = np.isnan(values)
    how = f"{column.kind}s" + (f" in {column.unit}" if column.unit else "")
    if gaps.any():
        from sklearn.impute import SimpleImputer  # takes longer to import than most tables do to read

        imputer = SimpleImputer(strategy="constant", fill_value=column.fill, keep_empty_features=True)
        values = imputer.fit_transform(values)
        how += f", {counted(gaps.sum(), 'gap')} filled with the median" + " and flagged" * column.flagged
    features = values - column.origin
    return np.hstack([features, gaps]) if column.flagged else features, how


def unit_of(cells: Cells) -> str:
    numbers = (numerals.read(text, cells.mark) for text in cells.texts[cells.sample])
    units = Counter(number[1] for number in numbers if number)
    return max(units, key=units.__getitem__, default="")


def _detect(cells: Cells, unit: str) -> Kind:
    sample = cells.sample
    texts, counts = cells.texts[sample], cells.counts[sample]

    def holds(values: np.ndarray) -> bool:
        """True despite some other texts if they look like slips, so that reading the column names them."""
        fits = ~np.isnan(values)
        return bool(fits.mean() >= 0.5 and (counts[~fits].sum() <= 1 or fits.sum() > FEW))

    if not len(sample):
        return "category"
    numbers = numerals.parse(texts, cells.mark, unit)
    # 36 months beside 60 months, 12A beside 12B and 4th beside 1st are names.
    names = len(sample) <= FEW or ((len(unit) == 1 or unit == "th") and np.isnan(numbers).any())
    if holds(numbers) and not (numerals.is_word(unit) and names):
        return "number"
    readings = dates.readings(texts, cells.data.date_order)
    return "date" if any(map(holds, readings.values())) else "category"


def _identifies(name: str, values: np.ndarray) -> bool:
    """Whether whole numbers name the rows, or the people in them, and measure nothing."""
    if (values % 1).any():
        return False
    different = len(np.unique(values))
    if _ID_NAME.search(name):
        return different > min(limits.MAX_CATEGORIES, len(values) / 2)
    if different < max(len(values), _SERIAL_ROWS):
        return False
    return bool(_SERIAL_NAME.search(name) or np.ptp(values) < 2 * len(values))


def _categories(cells: Cells, as_spelled: bool) -> tuple[str, ...]:
    commonest = np.sort(np.argsort(-cells.counts, stable=True)[: limits.MAX_CATEGORIES])
    texts = cells.texts[commonest].tolist()
    if not as_spelled:
        advice = "add the column to data.categories"
        classes.check_spelling(texts, lambda at: cells.place_of(int(commonest[at])), advice)
    return classes.ordered(texts)


def _one_hot(cells: Cells, column: Column) -> tuple[np.ndarray, str]:
    """A value outside the categories sets none of their features."""
    from sklearn.preprocessing import OneHotEncoder

    count = len(column.categories)
    found = classes.lookup(cells.texts.tolist(), column.categories)
    strange = [at for at in np.flatnonzero(found < 0).tolist() if not is_gap(cells.texts[at], cells.data)]
    if count < limits.MAX_CATEGORIES and cells.counts[strange].sum() > len(cells.codes) / 2:
        # Most of the column would be lost, so it must be coded in another way: m and f for male and female.
        text = cells.texts[strange[0]]
        raise classes.unknown(cells.place_of(strange[0]), "category", text, column.categories)
    encoder = OneHotEncoder(
        categories=[np.arange(count)], handle_unknown="ignore", sparse_output=False, dtype=np.float32
    )
    how = "1 category" if count == 1 else f"{count} categories"
    if others := cells.counts[found < 0].sum():
        how += f", {counted(others, 'row')} in none of them"
    return encoder.fit_transform(found[cells.codes, None]), how
