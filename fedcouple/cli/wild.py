"""`fedcouple reproduce wild`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pydantic import ValidationError
from rich.progress import track

from fedcouple import plugins
from fedcouple.cli.progress import console
from fedcouple.cli.studies import MARKER, claim_folder, print_table
from fedcouple.errors import SettingsError
from fedcouple.settings import parse_overrides
from fedcouple.studies import tables
from fedcouple.studies.sweep_file import parse_data_paths
from fedcouple.studies.wild import summary
from fedcouple.studies.wild.study import Settings, load_images, score_all


def _settings(overrides: Sequence[str], data: Sequence[str]) -> tuple[Settings, str | None]:
    changes, problems = parse_overrides(overrides)
    places, malformed = parse_data_paths(data)
    problems += malformed
    try:
        settings = Settings.model_validate(changes)
    except ValidationError as error:
        problems += [f"{detail['loc'][0]}: {detail['msg'].lower()}" for detail in error.errors()]
        problems.append("wild takes first-seed, federations and defences")
    if problems:
        raise SettingsError(problems)
    defences = [plugins.anchored(n, Path()) if plugins.is_import_path(n) else n for n in settings.defences]
    return settings.model_copy(update={"defences": list(dict.fromkeys(defences))}), places.get(
        "fashion-mnist"
    )


def reproduce_wild(out: Path, overrides: Sequence[str], data: Sequence[str], *, dry_run: bool) -> None:
    settings, fashion_mnist = _settings(overrides, data)
    title = f"{settings.federations:,} random federations from seed {settings.first_seed}"
    console.print(f"{title}, against {', '.join(settings.defences)}.")
    if dry_run:
        return
    claim_folder(out)
    scored = score_all(settings, partial(load_images, fashion_mnist=fashion_mnist))
    rows = [
        row for some in track(scored, "Federations", settings.federations, console=console) for row in some
    ]

    columns = list(dict.fromkeys(key for row in rows for key in row))
    tables.write_csv(out / MARKER, [columns, *([row.get(key) for key in columns] for row in rows)])
    found = summary.summarise(rows)
    print_table(title, grid := summary.grid(found))
    (out / "table.md").write_text(f"# {title}\n\n{tables.markdown_table(grid)}\n", encoding="utf-8")
    summary.draw(out / "harm-and-protection.png", found)
    for (name, error), count in Counter((r["defence"], r["error"]) for r in rows if "error" in r).items():
        console.print(f"{name} could not run on {count} of them: {error}")
    console.print(f"Tables and pictures are in {out}")
