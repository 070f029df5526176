"""The `fedcouple` command. Commands import what they need when they run, so that `--help` is instant."""

import io
import os
import sys

import typer

from fedcouple.cli import demo, deploy, report, simulate, sweep
from fedcouple.errors import FedcoupleError
from fedcouple.launch.processes import OFFLINE, termination_as_interrupt

app = typer.Typer(
    help="Federated learning on Flower that finds poisoning clients and shows the evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo, simulate, sweep, deploy, report):
    for command in module.COMMANDS:
        app.command()(command)


def main() -> None:
    os.environ.update(OFFLINE)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # λ, σ and users' names, in any locale
    try:
        with termination_as_interrupt():
            app()
    except FedcoupleError as error:
        print(f"fedcouple: {error}", file=sys.stderr)
        sys.exit(1)
