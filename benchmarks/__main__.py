"""Times each piece of work beside its baseline, and prints a Markdown table. Leave the machine idle."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from benchmarks import simulations
from benchmarks.measure import Comparison
from fedcouple.launch.processes import OFFLINE


def _aggregation() -> Iterator[Comparison]:
    from benchmarks.aggregation import aggregation

    return aggregation()


def _deployment() -> Iterator[Comparison]:
    from benchmarks.deployment import measure_deployment

    theirs, mine = measure_deployment()
    yield Comparison("A deployed round, 3 clients on digits", theirs.median_seconds, mine.median_seconds, "s")


def _recipes() -> Iterator[Comparison]:
    from benchmarks.recipes import recipes

    return recipes()


def _loaders(paths: dict[str, str]) -> Iterator[Comparison]:
    from benchmarks.loaders import measure_loaders

    for row in measure_loaders(paths):
        work = f"Loading {row.loader}, {row.examples:,} examples: cold, then cached"
        yield Comparison(work, row.cold_seconds, row.cached_seconds, "s")


def _line(row: Comparison) -> str:
    memory = "" if row.our_mib is None else f"{row.baseline_mib:,.0f} → {row.our_mib:,.0f}"
    times = (
        f"{value:.3g} {row.unit}" if value < 1000 else f"{value:,.0f} {row.unit}"
        for value in (row.baseline, row.ours)
    )
    ratio = f"{row.baseline / row.ours:.2f}×"
    if row.ratios:
        ratio = f"{statistics.median(row.ratios):.2f}× ({min(row.ratios):.2f}–{max(row.ratios):.2f})"
    return "| " + " | ".join([row.work, *times, ratio, memory, row.note]) + " |"


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.update(OFFLINE)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def _rounds(name: str) -> Iterator[Comparison]:
        return simulations.rounds(name, paths, options.pairs, options.pfl)

    groups: dict[str, Callable[[], Iterable[Comparison]]] = {
        "help": simulations.help_text,
        "aggregation": _aggregation,
        **{name: partial(_rounds, name) for name in simulations.JOBS},
        "sweep": lambda: simulations.sweep(options.pairs),
        "recipes": _recipes,
        "scale": lambda: simulations.scale(paths),
        "deployment": _deployment,
        "loaders": lambda: _loaders(paths),
    }
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"by default all: {', '.join(groups)}")
    parser.add_argument(
        "--data", action="append", default=[], metavar="NAME=PATH", help="rows need their data"
    )
    parser.add_argument("--pairs", type=int, default=3, help="how often each side of a simulation runs")
    parser.add_argument("--pfl", metavar="PYTHON", help="the Python of an environment with pfl and torch")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - set(groups):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    paths = dict(entry.split("=", 1) for entry in options.data)
    print("| Work | Baseline | fedcouple | Ratio | Peak MiB | Note |\n|---|--:|--:|--:|--:|---|")
    for group in options.groups or groups:
        for row in groups[group]():
            print(_line(row), flush=True)


if __name__ == "__main__":
    main()
