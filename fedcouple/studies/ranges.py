"""Settings that a sweep draws for each seed."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcouple.errors import SettingsError
from fedcouple.seeds import stream
from fedcouple.settings import Flat

DIGITS = 4  # significant, so that a drawn value can be read and typed again


def _rounded(value: float, low: float, high: float) -> float:
    return float(min(max(float(f"{value:.{DIGITS}g}"), low), high))


_DRAWS: dict[str, Callable[[np.random.Generator, list[Any]], Any]] = {
    "uniform": lambda rng, ends: _rounded(rng.uniform(*ends), *ends),
    "log-uniform": lambda rng, ends: _rounded(math.exp(rng.uniform(*np.log(ends))), *ends),
    "integer": lambda rng, ends: int(rng.integers(ends[0], ends[1], endpoint=True)),
    "choice": lambda rng, values: values[rng.integers(len(values))],
}


class Ranges:
    """Takes a `[random]` table with dotted keys, each a setting's key and then its distribution."""

    def __init__(self, table: Flat) -> None:
        self._ranges: dict[str, tuple[str, list[Any]]] = {}
        problems = []
        for path, values in table.items():
            key, _, kind = path.rpartition(".")
            if problem := self._problem(key, kind, values):
                problems.append(f"random.{path}: {problem}")
            self._ranges[key] = kind, values
        if problems:
            raise SettingsError(problems)

    def _problem(self, key: str, kind: str, values: Any) -> str | None:
        if not key or kind not in _DRAWS:
            return f"write KEY = {{ uniform = [LOW, HIGH] }}, with one of {', '.join(_DRAWS)}"
        if key == "seed" or key in self._ranges:
            return "the seed decides the draws" if key == "seed" else "a setting takes one distribution"
        if kind == "choice":
            return None if isinstance(values, list) and values else "give a list of values"
        numbers = (int,) if kind == "integer" else (int, float)
        is_pair = isinstance(values, list) and [type(end) in numbers for end in values] == [True, True]
        if not (is_pair and -(2**63) < values[0] <= values[1] < 2**63):
            return f"give two {'whole ' * (kind == 'integer')}numbers, the lower first"
        return "its ends must be above 0" if kind == "log-uniform" and values[0] <= 0 else None

    def draw(self, seed: int) -> Flat:
        """Each key has a stream of its own, so that adding a range leaves the other draws as they were."""
        return {
            key: _DRAWS[kind](stream(seed, "range", zlib.crc32(key.encode())), values)
            for key, (kind, values) in self._ranges.items()
        }
