"""Writes the report: one page that fetches nothing."""

import logging
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedcouple import __version__
from fedcouple.errors import FedcoupleError
from fedcouple.report import charts
from fedcouple.report.audit import counted
from fedcouple.report.matrices import clients_of, confusion, verdict_lists, verdict_map
from fedcouple.report.numbers import score_text
from fedcouple.report.record import Record, compared_scores, last_known
from fedcouple.report.windows import window_views
from fedcouple.runs.decisions import read_decisions
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import write_atomically

MAX_DECISIONS = 200

logger = logging.getLogger(__name__)


def _titles(folders: Sequence[RunFolder]) -> list[str]:
    """As little of each path as tells the runs apart."""
    paths = [folder.path.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath([p.parent for p in paths]))) for path in paths]


def _section(record: Record, share: float) -> dict[str, Any]:
    clients = clients_of(record)
    malicious = set(record.truth["malicious"] if record.truth else ())
    return {
        "record": record,
        "recall": charts.recall_chart(record, charts.WIDE),
        "narrow_recall": charts.recall_chart(record, charts.NARROW),
        "metrics": {name: charts.metric_chart(record, name) for name in record.metrics},
        "coupling": charts.coupling_chart(record),
        "epsilon": charts.epsilon_chart(record),
        "decisions": read_decisions(record.folder)[-MAX_DECISIONS:],
        "verdicts": verdict_lists(record, clients, share),
        "data": {
            "clients": clients,
            "since": [record.under_attack.get(client) for client in clients],
            "malicious": [at for at, client in enumerate(clients) if client in malicious],
            "map": verdict_map(record, clients, share),
            "views": window_views(record, clients, share),
            "confusion": confusion(record),
        },
    }


def _comparison(records: Sequence[Record]) -> list[dict[str, Any]]:
    return [
        {
            "label": label,
            "last": [last_known(values) for values in series],
            "chart": charts.comparison_chart(records, label, series),
        }
        for label, series in compared_scores(records).items()
    ]


def _render(records: Sequence[Record]) -> str:
    # `flwr run` bundles this code without its assets, which an installed copy then supplies.
    installed = [Path(entry, "fedcouple", "report", "assets") for entry in sys.path]
    environment = Environment(
        loader=FileSystemLoader([Path(__file__).parent / "assets", *installed]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters["counted"] = counted
    environment.filters["score"] = partial(score_text, decimals=3)
    return environment.get_template("page.html").render(
        sections=[_section(record, 1 / len(records)) for record in records],
        comparison=_comparison(records) if len(records) > 1 else [],
        version=__version__,
    )


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Report on run folders, finished or not. For a single run, `out` is its report.html by default."""
    if not runs:
        raise FedcoupleError("Name at least one run folder to report on.")
    folders = [RunFolder(run) for run in runs]
    if out is None and len(runs) > 1:
        raise FedcoupleError(
            "Give --out: a page that compares several runs belongs in none of their folders."
        )
    out = Path(out or Path(runs[0]) / "report.html")
    if out.is_dir():
        raise FedcoupleError(f"{out} is a folder. Name the page to write, such as {out / 'report.html'}.")
    if not out.parent.is_dir():
        raise FedcoupleError(f"Cannot write {out}: there is no folder {out.parent}.")
    records = [Record(folder, title) for folder, title in zip(folders, _titles(folders), strict=True)]
    write_atomically(out, _render(records).encode(errors="replace"))
    return out


def closing_report(run: Path) -> Path | None:
    """The report at the end of a run. The run has succeeded by then, so a failure is only a warning."""
    try:
        return write_report([run])
    except Exception as error:
        logger.warning("The run is complete, but its report failed: %s: %s", type(error).__name__, error)
        return None
