"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigSource = Annotated[
    str,
    typer.Argument(metavar="CONFIG", help="A TOML file, or a preset: digits, fashion-mnist, cifar10, lfw."),
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. By default a new one under runs/.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
