"""Keeps decoded tasks on disk, so that all processes map the same pages."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedcouple.errors import FedcoupleError
from fedcouple.locations import CACHE_VARIABLE, cache_folder
from fedcouple.tasks.task import Examples, Schema, Task

FORMAT = 5  # raise it when the same files would decode differently
_ABSENT_OR_DAMAGED = (OSError, ValueError, EOFError)


@dataclass(frozen=True)
class Source:
    """The files that a task comes from, and how to decode them."""

    files: Sequence[str | Path]
    decode: Callable[[], Task]


def private_folder(name: str) -> Path:
    folder = cache_folder() / name
    try:
        for level in (folder.parent, folder):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error) from error
    return folder


def cached(identity: str, source: Source) -> Task:
    """The task as read-only memory maps. It is decoded only if its files have changed."""
    versions = private_folder("tasks") / _digest(identity)
    entry = versions / _fingerprint(source.files)
    with suppress(*_ABSENT_OR_DAMAGED):
        return _open(entry)
    from filelock import FileLock  # slow to import, and a hit does without it

    with FileLock(versions.with_suffix(".lock")):
        with suppress(*_ABSENT_OR_DAMAGED):
            return _open(entry)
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
        (draft / "notes.json").write_text(json.dumps(task.notes), encoding="utf-8")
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

    schema = Schema.from_json((entry / "schema.json").read_text(encoding="utf-8"))
    notes = tuple(json.loads((entry / "notes.json").read_bytes()))
    return Task(schema, examples("train"), examples("test"), notes)


def _unwritable(error: OSError) -> FedcoupleError:
    return FedcoupleError(f"cannot write to the cache ({error}); set {CACHE_VARIABLE} to another folder")
