"""Reads a sweep file into its cells."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from fedcouple.config import Config, Count, Section
from fedcouple.errors import SettingsError
from fedcouple.server.checks import checked
from fedcouple.settings import (
    Flat,
    anchored,
    describe_error,
    flatten,
    parse_overrides,
    read_source,
    read_toml,
)
from fedcouple.studies.ranges import Ranges

MAX_CELLS = 10_000
_TOO_MANY = f"the sweep has more than the limit of {MAX_CELLS:,} cells"


def _counted(seeds: Any) -> Any:
    return list(range(min(seeds, MAX_CELLS + 1))) if type(seeds) is int else seeds


Seeds = Annotated[list[int], BeforeValidator(_counted), Field(min_length=1)]


class Level(Section):
    """A row or a column. Its other keys are settings."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=True)

    label: str
    base: str | None = None
    seeds: Seeds | None = None
    window: Count | None = None
    skip: list[str] = []  # a row's: the labels of columns that it leaves empty
    published: dict[str, list[float]] = {}  # a row's: by metric, a value or nan for each column


class SweepFile(Section):
    title: str = "Sweep"
    note: str = ""  # shown with the results
    base: str | None = None
    seeds: Seeds | None = None
    metrics: Annotated[list[str], Field(min_length=1)] = ["accuracy", "victim-recall"]
    last_rounds: Count = 1  # scores are the mean over these
    evaluate_every_round: bool = True
    prefix_strategy: str | None = None  # takes the strategy's place before attack.start
    window: Count = 5  # rounds, for the metrics and pictures of clusters
    scatter: bool = False
    settings: dict[str, Any] = {}
    random: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    rows: list[Level] = []
    columns: list[Level] = []


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    config: Config
    window: int
    published: Mapping[str, float]
    drawn: Flat  # the settings that came from ranges


@dataclass(frozen=True)
class Sweep:
    file: SweepFile
    cells: list[Cell]


def parse_data_paths(entries: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The paths by name of `--data NAME=PATH`, and what is wrong with them."""
    places = dict(entry.partition("=")[::2] for entry in entries)
    return places, [f"--data {name}: write NAME=PATH" for name, place in places.items() if not place]


def read_sweep(
    path: Path, overrides: Sequence[str] = (), data_paths: Sequence[str] = (), only: str = ""
) -> Sweep:
    """`data_paths` holds NAME=PATH. `only` is a regular expression to find in a cell's "row / column"."""
    try:
        wanted = re.compile(only, re.IGNORECASE)
    except re.error as error:
        raise SettingsError([f"--only is not a regular expression: {error}"]) from None
    try:
        file = SweepFile.model_validate(read_toml(path))
    except ValidationError as error:
        raise SettingsError(describe_error(detail) for detail in error.errors()) from None
    changes, problems = parse_overrides(overrides)
    places, malformed = parse_data_paths(data_paths)
    problems += malformed
    axes, ranges = _axes(file), Ranges(flatten(file.random))
    if math.prod(map(len, axes)) * len(file.seeds or [0]) > MAX_CELLS:
        raise SettingsError([_TOO_MANY])

    cells: list[Cell] = []
    found: dict[str, str] = {}  # each problem, as it was first met
    for levels in itertools.product(*axes):
        *row_levels, column = levels
        row = ", ".join(level.label for level in row_levels)
        skipped = any(column.label in level.skip for level in row_levels)
        if skipped or not wanted.search(f"{row} / {column.label}"):
            continue
        shared, own = _settings(file, levels, path.parent)
        at = axes[-1].index(column)
        published = {m: v[at] for level in row_levels for m, v in level.published.items() if at < len(v)}
        seeds = _last("seeds", file, levels) or [(shared | own).get("seed", 0)]
        if len(cells) + len(seeds) > MAX_CELLS:
            raise SettingsError([_TOO_MANY])
        for seed in [changes["seed"]] if "seed" in changes else seeds:
            drawn = ranges.draw(seed) if type(seed) is int and seed >= 0 else {}
            drawn = {key: value for key, value in drawn.items() if key not in own | changes}
            flat = shared | anchored(drawn, path.parent) | own
            if place := places.get(flat.get("data.name", "")):
                flat |= anchored({"data.path": place}, Path())
            try:
                config = checked(_resolved(flat | changes | {"seed": seed}))
            except SettingsError as error:
                for problem in error.problems:
                    found.setdefault(problem, f"{problem} (seed {seed} drew {drawn})" if drawn else problem)
                continue
            cells.append(Cell(row, column.label, config, _last("window", file, levels), published, drawn))
    problems += found.values()
    if problems or not cells:
        raise SettingsError(problems or ["no cell is left to run"])
    return Sweep(file, cells)


def _resolved(flat: Flat) -> Flat:
    """A value "{KEY}" stands for that setting's value, or the first of its values."""
    resolved = dict(flat)
    for key, value in flat.items():
        if isinstance(value, str) and value[:1] + value[-1:] == "{}" and value[1:-1] in flat:
            other = flat[value[1:-1]]
            resolved[key] = other[0] if isinstance(other, list) and other else other
    return resolved


def _axes(file: SweepFile) -> list[list[Level]]:
    """The last axis gives the table's columns, and all the others its rows."""
    grid = [
        [
            Level.model_validate({"label": f"{key}={value}", key: value})
            for value in (values if isinstance(values, list) else [values])
        ]
        for key, values in flatten(file.grid).items()
    ]
    axes = [*([file.rows] if file.rows else []), *grid, *([file.columns] if file.columns else [])]
    for axis in axes:
        if len({level.label for level in axis}) < len(axis):
            raise SettingsError(
                [f"two entries have the same label, among: {[level.label for level in axis]}"]
            )
    blank = [Level(label="")]
    return axes if len(axes) > 1 else [blank, *axes] if file.columns else [*(axes or [blank]), blank]


def _last(key: str, file: SweepFile, levels: Sequence[Level]) -> Any:
    """The value that the row gives, or else the column, or else the file."""
    return next((value for source in (*levels, file) if (value := getattr(source, key))), None)


def _settings(file: SweepFile, levels: Sequence[Level], folder: Path) -> tuple[Flat, Flat]:
    """Those that draws replace, and the cell's own, which replace draws."""
    base, own = _last("base", file, levels), Flat()
    for level in levels:
        own |= anchored(flatten(level.model_extra or {}), folder)
    return (read_source(base, folder) if base else {}) | anchored(flatten(file.settings), folder), own
