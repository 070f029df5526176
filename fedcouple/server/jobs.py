"""A job is a run folder that waits for its rounds."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tomli_w

from fedcouple.config import Config
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import write_atomically
from fedcouple.runs.writer import claim, mark
from fedcouple.settings import flatten
from fedcouple.tasks.loading import shared_task

_MAY_CHANGE_ON_RESUME = (
    "engine.",
    "federation.rounds",
    "federation.deadline",
    "federation.exclude",
    "federation.pardon",
)


@dataclass(frozen=True)
class Job:
    config: Config
    out: Path

    @classmethod
    def read(cls, out: Path) -> Self:
        return cls(Config.model_validate(RunFolder(out).settings()), out)


def fresh_folder(parent: Path, config: Config) -> Path:
    """A name for a run that was given none."""
    data = config.data.name if config.data.name.replace("-", "").isalnum() else "own"
    return parent / f"{data}-{time.strftime('%Y%m%d-%H%M%S')}"


def prepare(
    config: Config,
    out: Path,
    resume: bool = False,
    origin: Path | None = None,
    origin_round: int | None = None,
) -> Job:
    """Make the run folder, or check that the one at `out` can go on under these settings."""
    if resume and origin:
        raise FedcoupleError("Give --resume or --from, not both.")
    if origin_round is not None and not origin:
        raise FedcoupleError("--from-round needs --from.")
    if resume:
        _check_resume(config, RunFolder(out))
        return reopen(config, RunFolder(out))
    return create(config, out, _starting_point(config, RunFolder(origin), origin_round) if origin else None)


def create(config: Config, out: Path, origin: tuple[Path, int] | None) -> Job:
    """A new job. The run that it starts from need not have got that far yet."""
    about = {"origin": {"path": str(origin[0]), "round": origin[1]}} if origin else {}
    classes = shared_task(config.data).schema.classes
    return Job(config, RunFolder.create(out, config.as_dict(), classes=classes, **about).path)


def _check_resume(config: Config, folder: RunFolder) -> None:
    before, now = flatten(folder.settings()), flatten(config.as_dict())
    problems = [
        f"{key}: the run has {before.get(key)!r}, not {now.get(key)!r}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not key.startswith(_MAY_CHANGE_ON_RESUME)
    ]
    if problems:
        hint = f"To resume, give {folder.path / 'config.toml'} as CONFIG; to change settings, use --from."
        raise SettingsError([*problems, hint])
    done = max(folder.numbers_of("checkpoints"), default=0)
    if config.federation.rounds < done:
        raise SettingsError([f"federation.rounds: the run has already done {done}"])


def reopen(config: Config, folder: RunFolder) -> Job:
    """A job that goes on where an earlier one stopped."""
    claim(folder).release()
    write_atomically(folder.path / "config.toml", tomli_w.dumps(config.as_dict()).encode())
    mark(folder, "running")
    return Job(config, folder.path)


def _starting_point(config: Config, origin: RunFolder, number: int | None) -> tuple[Path, int]:
    kept = origin.numbers_of("checkpoints")
    if not kept:
        raise FedcoupleError(f"{origin.path} has not finished a round, so there is nothing to start from.")
    number = kept[-1] if number is None else number
    if number not in kept:
        raise FedcoupleError(f"{origin.path} keeps no checkpoint of round {number}. It has: {kept}.")
    problems = []
    if config.federation.rounds <= number:
        problems.append(f"federation.rounds: rounds count on from {number}, so it must be more than that")
    classes = list(shared_task(config.data).schema.classes)
    if origin.about.get("classes", classes) != classes:
        problems.append(f"data: its classes are not those of {origin.path}")
    if problems:
        raise SettingsError(problems)
    return origin.path, number
