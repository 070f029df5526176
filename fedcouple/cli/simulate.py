"""`fedcouple simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from fedcouple.cli.options import ConfigSource, Out, Overrides, Resume


def simulate(
    source: ConfigSource,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
    origin: Annotated[
        Path | None, typer.Option("--from", help="Start from another run's model and defence state.")
    ] = None,
    origin_round: Annotated[
        int | None,
        typer.Option("--from-round", help="The round of that run to start from. By default its last."),
    ] = None,
) -> None:
    """Run a federation on Ray."""
    from fedcouple.errors import FedcoupleError
    from fedcouple.launch.simulation import simulator
    from fedcouple.settings import parse_overrides, read_source, validate

    if resume and out is None:
        raise FedcoupleError("--resume needs --out: the folder of the run to continue.")
    unchecked, _ = validate(read_source(source) | parse_overrides(overrides or [])[0])
    with simulator([unchecked]) as ray:  # it starts while the rest is imported and checked
        from fedcouple.cli.progress import Follower, console, print_outcome, print_start
        from fedcouple.runs.folder import RunFolder
        from fedcouple.server.checks import checked_config
        from fedcouple.server.jobs import fresh_folder, prepare

        config = checked_config(source, overrides or [], resumed=out if resume else None)
        job = prepare(config, out or fresh_folder(Path("runs"), config), resume, origin, origin_round)
        clients, rounds = config.federation.clients, config.federation.rounds
        console.print(f"{config.strategy.name} on {config.data.name}: {clients} clients, in {job.out}")
        print_start(job)
        with Follower([job.out], rounds - RunFolder(job.out).inherited_rounds) as follower:
            ray.run([job], follower.update)
    print_outcome(job.out)


COMMANDS = [simulate]
