"""Runs a study with progress, and prints and writes what it found."""

from pathlib import Path

from rich import box
from rich.table import Table as RichTable

from fedcouple.cli.progress import Follower, console
from fedcouple.errors import FedcoupleError
from fedcouple.launch.simulation import simulator
from fedcouple.studies import tables
from fedcouple.studies.study import Result, Study

MARKER = "cells.csv"


def print_work(study: Study) -> None:
    console.print(
        f"{study.file.title}: {len(study.cells)} cells. {study.rounds_left:,} rounds to run, "
        f"of {study.rounds_if_separate:,} as separate runs."
    )


def print_estimate(study: Study) -> None:
    if study.rounds_left:
        seconds = study.estimate_seconds()
        console.print(
            "Estimate: " + (f"{seconds:.0f} s." if seconds < 120 else f"{seconds / 60:.0f} minutes.")
        )


def _run(study: Study) -> None:
    if not (stretches := study.plan.stretches):
        return
    with simulator([stretch.config for stretch in stretches]) as ray:
        jobs = [stretch.job() for stretch in stretches]
        own = sum(s.config.federation.rounds - (s.origin[1] if s.origin else 0) for s in stretches)
        print_estimate(study)
        with Follower([job.out for job in jobs], own, verbose=False) as follower:
            ray.run(jobs, follower.update)


def print_table(title: str, grid: list[list[str]]) -> None:
    header, *body = grid
    shown = RichTable(*header, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for row in body:
        shown.add_row(*row)
    for column in shown.columns:
        column.overflow = "fold"
    console.print(shown, soft_wrap=False)


def claim_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not (out / MARKER).exists() and any(out.iterdir()):
            raise FedcoupleError(f"{out} holds files that are not a sweep's. Choose another --out.")
        (out / MARKER).touch()
    except OSError as error:
        raise FedcoupleError(f"Cannot write to {out}: {error.strerror}.") from error


def run_and_publish(study: Study, out: Path) -> list[Result]:
    """Raises, after writing what the other cells found, if any cell failed."""
    claim_folder(out)
    _run(study)

    from fedcouple.studies import pictures  # matplotlib is slow to import

    file, results = study.file, study.results()
    found = tables.tables_of(results, file.metrics)
    caption = tables.legend(found, file.note)
    for table in found:
        print_table(table.title, table.grid())
    tables.write_markdown(out / "table.md", file.title, caption, found)
    tables.write_summary_csv(out / "table.csv", found)
    tables.write_cells_csv(out / MARKER, results, file.metrics)
    pictures.draw_heat_map(out / "heatmap.png", file.title, found[0])
    if file.scatter:
        pictures.draw_scatter(out / "scatter.png", file.title, results)
    console.print(f"{caption}\nTables and pictures are in {out}".strip())
    failures = [
        f"{r.cell.row} / {r.cell.column}, seed {r.cell.config.seed}: {r.error}" for r in results if r.error
    ]
    if failures:
        raise FedcoupleError("\n  ".join([f"{len(failures)} of {len(results)} cells failed:", *failures]))
    return results
