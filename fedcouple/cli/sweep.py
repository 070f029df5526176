"""`fedcouple sweep` and `fedcouple reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from fedcouple.cli.options import Overrides
from fedcouple.errors import FedcoupleError
from fedcouple.locations import cache_folder

STUDIES = Path(__file__).parents[1] / "studies" / "files"
WILD = "wild"

SweepOut = Annotated[Path, typer.Option(help="The folder for the tables and pictures.")]
DataPaths = Annotated[
    list[str] | None, typer.Option("--data", metavar="NAME=PATH", help="Where a data set is.")
]
Only = Annotated[str, typer.Option(metavar="REGEX", help='Only cells whose "row / column" matches.')]
Store = Annotated[
    Path | None, typer.Option(help="Where finished runs are kept. By default in the user's cache.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the work and stop.")]


def sweep(
    file: Annotated[Path, typer.Argument(help="A sweep file.")],
    out: SweepOut,
    overrides: Overrides = None,
    data: DataPaths = None,
    only: Only = "",
    store: Store = None,
    dry_run: DryRun = False,
) -> None:
    """Run a grid of settings × seeds. Run it again to resume."""
    from fedcouple.cli import studies
    from fedcouple.studies.study import Study
    from fedcouple.studies.sweep_file import read_sweep

    study = Study(read_sweep(file, overrides or [], data or [], only), store or cache_folder() / "sweeps")
    studies.print_work(study)
    if dry_run:
        studies.print_estimate(study)
    else:
        studies.run_and_publish(study, out)


def reproduce(
    name: Annotated[
        str, typer.Argument(help=", ".join([*sorted(file.stem for file in STUDIES.glob("*.toml")), WILD]))
    ],
    out: SweepOut,
    overrides: Overrides = None,
    data: DataPaths = None,
    only: Only = "",
    store: Store = None,
    dry_run: DryRun = False,
) -> None:
    """Run one of the paper's tables or figures, or one of fedcouple's own studies."""
    if name.lower() == WILD:
        from fedcouple.cli.wild import reproduce_wild

        if only or store:
            raise FedcoupleError("wild takes neither --only nor --store. Choose with --set defences=[...].")
        reproduce_wild(out, overrides or [], data or [], dry_run=dry_run)
        return
    files = {file.stem: file for file in sorted(STUDIES.glob("*.toml"))}
    matches = [file for stem, file in files.items() if stem.replace("-", "") == name.lower().replace("-", "")]
    if not matches:
        raise FedcoupleError(f"There is no study {name!r}. Choose from: {', '.join([*files, WILD])}.")
    sweep(matches[0], out, overrides, data, only, store, dry_run)


COMMANDS = [sweep, reproduce]
