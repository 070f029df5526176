"""Reads dates and times as days since 1970."""

import re

import numpy as np
import pandas as pd

_TIME = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?(?: ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?))?"
_DAY_AND_TIME = rf"^(.*?)(?:(?:^|T|,? +)({_TIME}))?$"
_FILLERS = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|(?<=sep)t\b"
_NAMED = ("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y", "%Y %b", "%d%b%Y")
_CERTAIN = ("%Y %m %d", "%Y %m", "%m %Y", "%Y%m%d", *_NAMED, *(form.replace("%b", "%B") for form in _NAMED))
_BY_ORDER = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_EPOCH = pd.Timestamp(0, tz="UTC")


def readings(texts: np.ndarray, order: str | None) -> dict[str, np.ndarray]:
    """The days under each possible order of day, month and year; NaN for a text that is then no date.

    Formats are tried in turn because pandas, left to guess, reads 01/02/2026 as January in silence.
    """
    parts = pd.Series(texts, dtype=object).str.extract(_DAY_AND_TIME, flags=re.IGNORECASE | re.DOTALL)
    day_of, days = pd.factorize(parts[0])
    time_of, times = pd.factorize(parts[1].fillna("0:00").astype(object))
    time = _days("1970-01-01 " + times, "mixed")[time_of]

    spaced = days.str.replace(_FILLERS, "", case=False, regex=True)
    spaced = spaced.str.replace(r"[-/., ]+", " ", regex=True).str.strip()
    dashed = days.str.contains("-")
    certain = np.where(days == "", 0, np.nan)  # a time of day alone
    certain = _fill(certain, spaced, _CERTAIN)
    certain = _fill(certain, spaced.where(dashed), ("%b %y",))  # Excel's Jan-26; "Jan 26" is a day
    # A year of two digits comes first only with dashes, as in ISO dates.
    orders = [order] if order else list(_BY_ORDER) if dashed.any() else ["dmy", "mdy"]
    return {order: _fill(certain, spaced, _BY_ORDER[order])[day_of] + time for order in orders}


def _fill(days: np.ndarray, texts: pd.Index, formats: tuple[str, ...]) -> np.ndarray:
    days = days.copy()
    for form in formats:
        if (left := np.isnan(days)).any():
            days[left] = _days(texts[left], form)
    return days


def _days(texts: pd.Index, form: str) -> np.ndarray:
    moments = pd.to_datetime(texts, format=form, errors="coerce", utc=True).as_unit("us")
    return np.asarray((moments - _EPOCH.as_unit("us")).total_seconds()) / 86_400
