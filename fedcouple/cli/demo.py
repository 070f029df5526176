"""`fedcouple demo`."""

import time
from pathlib import Path
from typing import Annotated

import typer

RUNS = {
    "no-attack": ["strategy.name=fedavg", "attack.malicious=0"],
    "attacked": ["strategy.name=fedavg"],
    "defended": ["strategy.name=coupling-filter"],
}


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A folder for the runs. By default a new one under runs/.")
    ] = None,
) -> None:
    """See a class attacked and defended: offline, on handwritten digits, over real Flower and Ray."""
    from fedcouple.cli.progress import Follower, completed_summary, console, print_bans
    from fedcouple.launch.simulation import simulator
    from fedcouple.report.page import write_report
    from fedcouple.runs.folder import RunFolder
    from fedcouple.server.checks import checked_config
    from fedcouple.server.jobs import prepare

    out = out or Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    jobs = [prepare(checked_config("digits", overrides), out / name) for name, overrides in RUNS.items()]
    attack, federation = jobs[-1].config.attack, jobs[-1].config.federation
    victim = int(attack.source[0])
    console.print(
        f"{federation.clients} clients learn digits for {federation.rounds} rounds. "
        f"From round {attack.start}, {attack.malicious:.0%} label each {victim} as {attack.target[0]}."
    )
    follower = Follower([job.out for job in jobs], federation.rounds * len(jobs), verbose=False)
    with simulator([job.config for job in jobs]) as ray, follower:
        ray.run(jobs, follower.update)

    console.print(f"\n{'':<12}{f'Recall of {victim}':>12}{'Accuracy':>10}")
    for name, job in zip(RUNS, jobs, strict=True):
        summary = completed_summary(RunFolder(job.out))
        console.print(f"{name:<12}{summary['recall'][victim]:>12.3f}{summary['accuracy']:>10.3f}")
    console.print()
    print_bans(RunFolder(jobs[-1].out))
    console.print(f"The evidence: {write_report([job.out for job in jobs], out / 'report.html')}")


COMMANDS = [demo]
