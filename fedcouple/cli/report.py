"""`fedcouple report` and `fedcouple audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[
        Path | None, typer.Option(help="The page to write. For one run, RUN/report.html by default.")
    ] = None,
) -> None:
    """Write one self-contained page on a run, or on several side by side."""
    from fedcouple.report.page import write_report

    typer.echo(write_report(runs, out))


def audit(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder of any strategy.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Replay the detector on a run's evidence: who poisoned what, and since when."""
    from fedcouple.report import audit as auditor
    from fedcouple.runs.folder import RunFolder

    folder = RunFolder(run)
    found = auditor.audit(folder)
    findings = auditor.findings(folder, found, run)
    if as_json:
        typer.echo(json.dumps(findings, indent=2))
        return
    typer.echo(f"Audited {len(found.replay)} of {auditor.counted(found.rounds, 'round')}.")
    if not found.attacks:
        typer.echo(f"{found.headline}.")
    for attack in found.attacks:
        typer.echo(f"\n{found.describe(attack)}:")
        width = max(map(len, attack.clients))
        for culprit in attack.culprits:
            flagged = auditor.counted(len(culprit.flagged), "update")
            typer.echo(
                f"  {culprit.client:<{width}}  since round {culprit.since}, {flagged} flagged; "
                f"strongest: {culprit.reason}"
            )
        if attack.suspects:
            typer.echo(f"  In doubt, but not accused: {', '.join(attack.suspects)}")
    if found.limits:
        typer.echo("\n" + "\n".join(found.limits))
    if found.last_clean_round is not None:
        typer.echo(f"\nLast clean round: {found.last_clean_round or 'none'}")
    if findings["restart"]:
        origin = f"round {findings['checkpoint']}" if findings["checkpoint"] else "the beginning"
        typer.echo(f"To restart from {origin} without these clients:\n  {findings['restart']}")
    elif found.attacks and (number := findings["checkpoint"]):
        typer.echo(f"The model of round {number} is in {folder.file_of('checkpoints', number)}")


COMMANDS = [report, audit]
