"""Keeps decoded tasks on disk, so that all processes map the same pages."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedcouple.errors import FedcoupleError
from fedcouple.locations import CACHE_VARIABLE, cache_folder
from fedcouple.tasks.task import Examples, Schema, Task

FORMAT = 1  # raise it when the same files would decode differently


@dataclass(frozen=True)
class Source:
    """The files that a task comes from, and how to decode them."""

    files: Sequence[str | Path]
    decode: Callable[[], Task]


def private_folder(name: str) -> Path:
    folder = cache_folder() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error) from error
    return folder


def cached(identity: str, source: Source) -> Task:
    """The task as read-only memory maps. It is decoded only if its files have changed."""
    versions = private_folder("tasks") / _digest(identity)
    entry = versions / _fingerprint(source.files)
    if not entry.is_dir():
        from filelock import FileLock  # slow to import, and a hit does without it

        with FileLock(versions.with_suffix(".lock")):
            if not entry.is_dir():
                _store(source.decode(), entry)
    return _open(entry)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _fingerprint(files: Sequence[str | Path]) -> str:
    stats = zip(files, map(os.stat, files), strict=True)
    return _digest(f"{FORMAT}" + "".join(f"\0{file}:{s.st_size}:{s.st_mtime_ns}" for file, s in stats))


def _store(task: Task, entry: Path) -> None:
    # Earlier versions go, with whatever a killed process left. Maps that are open stay valid.
    shutil.rmtree(entry.parent, ignore_errors=True)
    draft = entry.with_suffix(".draft")
    try:
        draft.mkdir(parents=True)
        (draft / "schema.json").write_text(task.schema.to_json(), encoding="utf-8")
        for name, examples in (("train", task.train), ("test", task.test)):
            np.save(draft / f"{name}-inputs.npy", np.ascontiguousarray(examples.inputs))
            np.save(draft / f"{name}-labels.npy", examples.labels)
        draft.rename(entry)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise _unwritable(error) from error


def _open(entry: Path) -> Task:
    def examples(name: str) -> Examples:
        return Examples(*(np.load(entry / f"{name}-{part}.npy", "r") for part in ("inputs", "labels")))

    try:
        schema = Schema.from_json((entry / "schema.json").read_text(encoding="utf-8"))
        return Task(schema, examples("train"), examples("test"))
    except (OSError, ValueError, EOFError) as error:
        raise FedcoupleError(
            f"the cached data in {entry} is damaged ({error}); delete that folder"
        ) from error


def _unwritable(error: OSError) -> FedcoupleError:
    return FedcoupleError(f"cannot write to the cache ({error}); set {CACHE_VARIABLE} to another folder")
