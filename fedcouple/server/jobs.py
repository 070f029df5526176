"""A job is a run folder that waits for its rounds."""

import hashlib
import time
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedcouple.config import Config
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.gaps import rounds_without_line
from fedcouple.runs.ledger import save_charges
from fedcouple.runs.resume import check_start, resume_point, rewind, starting_round
from fedcouple.runs.writer import claim, mark
from fedcouple.server.budget import privacy_so_far
from fedcouple.server.checks import recorded_config
from fedcouple.settings import flatten
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.task import Task, listed

_MAY_CHANGE_ON_RESUME = (
    "engine.",
    "federation.rounds",
    "federation.deadline",
    "federation.exclude",
    "federation.pardon",
    "strategy.trusted-clients",
    "strategy.bans",
    "strategy.watch-only",
)


@dataclass(frozen=True)
class Job:
    config: Config
    out: Path
    done: int = field(default=0, compare=False)  # the round that it goes on from, when it was prepared
    superseded: Path | None = field(default=None, compare=False)  # where the rounds after that went

    @classmethod
    def read(cls, out: Path) -> Self:
        return cls(recorded_config(RunFolder(out)), out)


@lru_cache(maxsize=8)
def fingerprint(task: Task) -> str:
    """A hash of all that the model sees of the data."""
    digest = hashlib.sha256(repr((task.schema.classes, task.schema.offset, task.schema.scale)).encode())
    for examples in (task.train, task.test):
        digest.update(np.ascontiguousarray(examples.inputs).data)
        digest.update(np.ascontiguousarray(examples.labels).data)
    return digest.hexdigest()


def _frozen_checksum(config: Config) -> tuple[float, float] | None:
    """Of the parameters that neither travel nor are saved. The built-in models have none."""
    if config.model.name == "default":
        return None
    from fedcouple.tasks.models import seeded_model  # loads torch
    from fedcouple.tasks.weights import local_checksum

    return local_checksum(seeded_model(config, shared_task(config.data).schema))


def _about(config: Config, simulated: bool) -> dict[str, Any]:
    task = shared_task(config.data)
    keys = ("origin", "offset", "scale", "target_offset", "target_scale")
    return {
        "simulated": simulated,
        "classes": list(task.schema.classes),
        "scaling": {key: list(getattr(task.schema, key)) for key in keys},  # the model is useless without
        "data_hash": fingerprint(task),
    }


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
    *,
    simulated: bool = True,
) -> Job:
    """Make the run folder, or check that the one at `out` can go on under these settings."""
    check_start(resume, origin, origin_round)
    frozen = _frozen_checksum(config)
    if resume:
        folder = RunFolder(out)
        _check_kind(folder, simulated)
        _check_settings(config, folder)
        _check_data(config, folder)
        _check_frozen(frozen, folder)
        job = reopen(config, folder, simulated=simulated)
    else:
        start = _starting_point(config, RunFolder(origin), origin_round) if origin else None
        job = create(config, out, start, simulated=simulated)
    if frozen:
        RunFolder(job.out).describe(frozen=frozen)
    return job


def create(config: Config, out: Path, origin: tuple[Path, int] | None, *, simulated: bool = True) -> Job:
    """A new job. The run that it starts from need not have got that far yet."""
    about = _about(config, simulated)
    if origin:
        about["origin"] = {"path": str(origin[0]), "round": origin[1]}
    folder = RunFolder.create(out, config.as_dict(), **about)
    return Job(config, folder.path, folder.inherited_rounds)


def _check_kind(folder: RunFolder, simulated: bool) -> None:
    if "federation" not in folder.recorded_settings():
        raise FedcoupleError(f"{folder.path} was recorded by a strategy in another app, and cannot resume.")
    is_known = "simulated" in folder.about or folder.simulated or folder.own_rounds()
    if is_known and folder.simulated != simulated:
        raise FedcoupleError(
            f"{folder.path} holds a deployment's run. Resume it with `fedcouple server`, "
            "or simulate on from it in another folder with --from."
            if simulated
            else f"{folder.path} holds a simulation. Resume it with `fedcouple simulate`."
        )


def _check_settings(config: Config, folder: RunFolder) -> None:
    before, now = flatten(recorded_config(folder).as_dict()), flatten(config.as_dict())
    problems = [
        f"{key}: the run has {before.get(key)!r}, not {now.get(key)!r}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not key.startswith(_MAY_CHANGE_ON_RESUME)
    ]
    if problems:
        hint = f"To resume, give {folder.path / 'config.toml'} as CONFIG, as the run wrote it"
        raise SettingsError([*problems, f"{hint}; to change settings, use --from."])


def _class_problem(config: Config, folder: RunFolder) -> str | None:
    classes = list(shared_task(config.data).schema.classes)
    if (before := folder.about.get("classes", classes)) == classes:
        return None
    return f"data: its classes are {listed(classes)}, but those of {folder.path} are {listed(before)}"


def _check_data(config: Config, folder: RunFolder) -> None:
    if problem := _class_problem(config, folder):
        raise SettingsError([problem])
    if folder.about.get("data_hash") not in (None, fingerprint(shared_task(config.data))):
        hint = "Put them back, or start a new run" + " from this one with --from" * folder.simulated
        raise SettingsError([f"data: the examples have changed since {folder.path} began. {hint}."])


def _check_frozen(frozen: tuple[float, float] | None, folder: RunFolder) -> None:
    if frozen and "frozen" in folder.about:
        from fedcouple.tasks.weights import checksums_differ

        if checksums_differ(folder.about["frozen"], frozen):
            problem = f"model: its frozen parameters have changed since {folder.path} began"
            raise SettingsError([f"{problem}. Load the same pretrained weights, or start a new run."])


def reopen(config: Config, folder: RunFolder, *, simulated: bool = True) -> Job:
    """A job that goes on where an earlier one stopped."""
    with claim(folder):
        done, rounds = resume_point(folder), config.federation.rounds
        if rounds < done or (rounds == done and done in rounds_without_line(folder)):
            raise SettingsError([f"federation.rounds: the run has already done {done}"])
        if not simulated and (privacy := privacy_so_far(config, folder, done, seeded=False)):
            save_charges(folder, privacy)
        superseded = rewind(folder, done)
        folder.describe(**_about(config, simulated))
        folder.change_settings(config.as_dict())
        mark(folder, "running")
    return Job(config, folder.path, done, superseded)


def _starting_point(config: Config, origin: RunFolder, number: int | None) -> tuple[Path, int]:
    number, problems = starting_round(origin, number), []
    if config.federation.rounds <= number:
        problems.append(f"federation.rounds: rounds count on from {number}, so it must be more than that")
    if problem := _class_problem(config, origin):
        problems.append(problem)
    if problems:
        raise SettingsError(problems)
    return origin.path, number
