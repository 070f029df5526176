"""Turns runs into jobs that compute shared rounds once, and keeps what they compute.

A branch is an endless sequence of rounds under one set of settings, which may fork from another branch.
The store holds a run folder for each stretch of a branch, named by the round that it ends at.
"""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fedcouple import plugins
from fedcouple.config import AttackSettings, Config, Strategy
from fedcouple.runs.folder import RunFolder
from fedcouple.server.jobs import Job, create, fingerprint, reopen
from fedcouple.settings import flatten
from fedcouple.studies.sources import fedcouple_hash, plugin_hash
from fedcouple.tasks.loading import shared_task

_WITHOUT_EFFECT: dict[str, bool | set[str]] = {
    "engine": True,
    "data": {"path", "test_path"},
    "federation": {"rounds", "evaluate_from", "deadline"},
}
_MAY_NAME_CODE = (".name", ".aggregator", ".optimizer", ".loss", ".metrics", ".transform")


@dataclass(frozen=True, eq=False)
class Branch:
    config: Config
    evaluated: int | None  # how many of a stretch's last rounds are evaluated; None for all
    fork: tuple[Branch, int] | None = None

    @cached_property
    def key(self) -> str:
        config, schema = self.config, shared_task(self.config.data).schema
        settings = config.model_dump(exclude=_WITHOUT_EFFECT)
        for side in ("source", "target") if schema.task != "regression" else ():
            settings["attack"][side] = [schema.class_index(ref) for ref in settings["attack"][side]]
        own_code = [
            plugin_hash(value)
            for key, value in flatten(settings).items()
            if key.endswith(_MAY_NAME_CODE) and isinstance(value, str) and plugins.is_import_path(value)
        ]
        fork = self.fork and (self.fork[0].key, self.fork[1])
        data = fingerprint(shared_task(config.data))
        identity = [fedcouple_hash(), data, settings, own_code, self.evaluated, fork]
        return hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:24]


def branch_of(config: Config, evaluated: int | None, prefix_strategy: str | None = None) -> Branch:
    """The branch that a run ends on. Before its attack starts, a run does not depend on the attack."""
    attack, clean_rounds = config.attack, config.attack.start - 1
    clean = config.model_copy(update={"attack": AttackSettings()})
    before = (
        clean.model_copy(update={"strategy": Strategy(name=prefix_strategy)}) if prefix_strategy else clean
    )
    after = config if attack.malicious else clean
    if config.federation.rounds <= clean_rounds or after == before:
        return Branch(before, evaluated)
    # Somebody else's strategy may keep state that no checkpoint holds.
    if not clean_rounds or plugins.is_import_path(before.strategy.name):
        return Branch(after, evaluated)
    return Branch(after, evaluated, (Branch(before, evaluated), clean_rounds))


@dataclass(frozen=True)
class Stretch:
    config: Config
    out: Path
    origin: tuple[Path, int] | None
    done: int  # rounds that already stand, its origin's included

    @property
    def rounds_left(self) -> int:
        return self.config.federation.rounds - self.done

    def job(self) -> Job:
        if (self.out / "run.json").exists():
            return reopen(self.config, RunFolder(self.out))
        shutil.rmtree(self.out, ignore_errors=True)  # a kill can leave a folder half made
        return create(self.config, self.out, self.origin)


@dataclass
class Plan:
    store: Path
    stretches: list[Stretch] = field(default_factory=list)  # each after the one that it starts from

    def folder(self, branch: Branch, rounds: int) -> Path:
        return self.store / branch.key / str(rounds)

    def _kept(self, branch: Branch) -> dict[int, RunFolder]:
        folders = [RunFolder(file.parent) for file in (self.store / branch.key).glob("*/run.json")]
        return {int(run.path.name): run for run in folders if run.summary()["status"] == "completed"}

    def add(self, runs: Iterable[tuple[Branch, int]]) -> None:
        """Plan what these runs need and the store lacks."""
        branches: dict[str, Branch] = {}
        ends: dict[str, set[int]] = defaultdict(set)
        forks: dict[str, set[int]] = defaultdict(set)
        for branch, rounds in runs:
            if rounds not in self._kept(branch):
                branches[branch.key] = branch
                ends[branch.key].add(rounds)
                if branch.fork:
                    trunk, number = branch.fork
                    branches[trunk.key] = trunk
                    forks[trunk.key].add(number)
        places: dict[tuple[str, int], Path] = {}
        waiting: list[tuple[int, Stretch]] = []
        for branch in sorted(branches.values(), key=lambda branch: branch.fork is not None):
            kept = self._kept(branch)
            holders = {number: run.path for run in kept.values() for number in run.numbers_of("checkpoints")}
            places |= {(branch.key, number): path for number, path in holders.items()}
            stops = {end for end, run in kept.items() if end in run.numbers_of("checkpoints")}
            for end in sorted(ends[branch.key] | (forks[branch.key] - holders.keys())):
                origin = (places[branch.fork[0].key, branch.fork[1]], branch.fork[1]) if branch.fork else None
                earlier = [stop for stop in stops if stop <= end - (branch.evaluated or 1)]
                if earlier and not plugins.is_import_path(branch.config.strategy.name):
                    origin = self.folder(branch, max(earlier)), max(earlier)
                stretch = self._stretch(branch, end, origin)
                waiting.append((origin[1] if origin else 0, stretch))
                places[branch.key, end] = stretch.out
                stops.add(end)
        self.stretches += [stretch for _, stretch in sorted(waiting, key=lambda entry: entry[0])]

    def _stretch(self, branch: Branch, end: int, origin: tuple[Path, int] | None) -> Stretch:
        first_evaluated = max(1, end + 1 - branch.evaluated) if branch.evaluated else 1
        federation = branch.config.federation.model_copy(
            update={"rounds": end, "evaluate_from": first_evaluated}
        )
        out = self.folder(branch, end)
        begun = RunFolder(out).numbers_of("checkpoints") if (out / "run.json").exists() else []
        done = max([*begun, origin[1] if origin else 0])
        return Stretch(branch.config.model_copy(update={"federation": federation}), out, origin, done)
