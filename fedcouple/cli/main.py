"""The `fedcouple` command. Commands import what they need when they run, so that `--help` is instant."""

import io
import os
import signal
import sys

import typer

from fedcouple.cli import demo, deploy, report, simulate, sweep
from fedcouple.errors import FedcoupleError
from fedcouple.launch.offline import OFFLINE

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo, simulate, sweep, deploy, report):
    for command in module.COMMANDS:
        app.command()(command)


@app.callback()
def _require_unix(context: typer.Context) -> None:
    """Federated learning on Flower that finds poisoning clients and shows the evidence."""
    only_reads = context.invoked_subcommand in [command.__name__ for command in report.COMMANDS]
    if sys.platform == "win32" and not only_reads:
        raise FedcoupleError(
            f"`{context.invoked_subcommand}` needs Linux or macOS, for Unix sockets and file permissions. "
            "On Windows, run it under WSL 2 or in Docker."
        )


def main() -> None:
    os.environ.update(OFFLINE)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # λ, σ and users' names, in any locale
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind the stack as Ctrl-C does
    try:
        app()
    except FedcoupleError as error:
        print(f"fedcouple: {error}", file=sys.stderr)
        sys.exit(1)
