"""A sweep's results as tables: the mean and spread over seeds, beside any published value."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedcouple.studies.metrics import metric_named
from fedcouple.studies.study import Result


@dataclass(frozen=True)
class Entry:
    values: list[float]  # one for each seed that has one
    published: float | None
    failed: int

    @property
    def mean(self) -> float | None:
        return float(np.mean(self.values)) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation."""
        return float(np.std(self.values, ddof=1)) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Table:
    metric: str
    rows: list[str]
    columns: list[str]
    entries: dict[tuple[str, str], Entry]

    @property
    def title(self) -> str:
        return metric_named(self.metric).title

    def text(self, row: str, column: str) -> str:
        entry, form = self.entries.get((row, column)), metric_named(self.metric).format
        if entry is None:
            return ""
        parts = ["–" if entry.mean is None else f"{entry.mean:z{form}}"]
        if entry.spread is not None:
            parts.append(f"± {entry.spread:{form}}")
        if entry.failed:
            parts.append(f"({entry.failed} failed)")
        if entry.published is not None:
            parts.append(f"[{entry.published:{form}}]")
        return " ".join(parts)

    def grid(self) -> list[list[str]]:
        """The header, then the rows, without the rows and columns that have nothing to show."""
        filled = [key for key in self.entries if self.text(*key) != "–"] or list(self.entries)
        filled_rows, filled_columns = (set(labels) for labels in zip(*filled, strict=True))
        rows = [row for row in self.rows if row in filled_rows]
        columns = [column for column in self.columns if column in filled_columns]
        return [
            ["", *(column or self.title for column in columns)],
            *([row, *(self.text(row, column) for column in columns)] for row in rows),
        ]


def tables_of(results: Sequence[Result], metrics: Sequence[str]) -> list[Table]:
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.cell.row, result.cell.column].append(result)
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*groups, strict=True))

    def entry(group: list[Result], metric: str) -> Entry:
        published = group[0].cell.published.get(metric, math.nan)
        values = [value for result in group if (value := result.values.get(metric)) is not None]
        return Entry(values, None if math.isnan(published) else published, sum(bool(r.error) for r in group))

    return [Table(m, rows, columns, {key: entry(group, m) for key, group in groups.items()}) for m in metrics]


def legend(tables: Sequence[Table], note: str) -> str:
    entries = [entry for table in tables for entry in table.entries.values()]
    parts = [
        "Mean ± standard deviation over seeds." * any(entry.spread is not None for entry in entries),
        "The paper's value is in brackets." * any(entry.published is not None for entry in entries),
        *note.split(),
    ]
    return " ".join(part for part in parts if part)


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>&]|(?<=\])\()", r"\\\1", " ".join(text.split()))


def markdown_table(grid: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_as_markdown, row))} |" for row in grid)
    return "\n".join([header, "|---|" + "--:|" * (len(grid[0]) - 1), *body])


def write_markdown(path: Path, title: str, caption: str, tables: Sequence[Table]) -> None:
    blocks = [f"# {_as_markdown(title)}", _as_markdown(caption)]
    for table in tables:
        blocks += [f"## {_as_markdown(table.title)}", markdown_table(table.grid())]
    path.write_text("\n\n".join(block for block in blocks if block) + "\n", encoding="utf-8")


def write_csv(path: Path, rows: Sequence[Sequence[object]]) -> None:
    def as_text(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([as_text(value) for value in row] for row in rows)


def write_summary_csv(path: Path, tables: Sequence[Table]) -> None:
    rows = [
        [*key, table.metric, entry.mean, entry.spread, len(entry.values), entry.published]
        for table in tables
        for key, entry in table.entries.items()
    ]
    write_csv(path, [["row", "column", "metric", "mean", "spread", "seeds", "published"], *rows])


def write_cells_csv(path: Path, results: Sequence[Result], metrics: Sequence[str]) -> None:
    drawn = list(dict.fromkeys(key for r in results for key in r.cell.drawn))
    rows = [
        [
            r.cell.row,
            r.cell.column,
            r.cell.config.seed,
            *(r.cell.drawn.get(key) for key in drawn),
            *(r.values.get(m) for m in metrics),
            r.error,
            str(r.folder),
        ]
        for r in results
    ]
    write_csv(path, [["row", "column", "seed", *drawn, *metrics, "error", "run"], *rows])
