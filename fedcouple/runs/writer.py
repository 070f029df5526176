"""Appends rounds to a run folder so that a kill at any moment loses at most the round in flight."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import save

from fedcouple.defence.evidence import Evidence
from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import FORMAT, Line, RunFolder
from fedcouple.runs.lines import detection
from fedcouple.runs.storage import pack, write_atomically, write_json

HISTORY_MEGABYTES = 256.0
MAX_CHECKPOINTS = 256


def claim(folder: RunFolder) -> FileLock:
    """The right to write to a run, until the lock is released or the process ends."""
    lock = FileLock(folder.path / ".lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=5)  # a killed command's processes take a moment to go
    except Timeout:
        raise FedcoupleError(f"Another process is still writing to {folder.path}.") from None
    except OSError as error:
        raise FedcoupleError(f"Cannot write to {folder.path}: {error.strerror}.") from error
    return lock


def mark(folder: RunFolder, status: str, **details: Any) -> None:
    write_json(folder.path / "summary.json", {"format": FORMAT, "status": status, **details})


def _encoded(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def _share(source: Path, target: Path) -> None:
    """These files never change, so two runs can have the same one."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        write_atomically(target, source.read_bytes())


class RunWriter:
    def __init__(self, folder: RunFolder, history_megabytes: float = HISTORY_MEGABYTES) -> None:
        self.folder = folder
        self._lock = claim(folder)
        self._history_bytes = history_megabytes * 2**20
        if (origin := folder.about.get("origin")) and not folder.numbers_of("checkpoints"):
            self._inherit(RunFolder(origin["path"]), origin["round"])
        self._kept = folder.numbers_of("checkpoints")
        self._discard_after(max(self._kept, default=0))
        mark(folder, "running")
        self._last_line_at = time.monotonic()

    def _inherit(self, origin: RunFolder, number: int) -> None:
        lines = [line for line in origin.rounds() if line["round"] <= number]
        write_atomically(self.folder.path / "inherited.jsonl", _encoded(lines))
        for earlier in origin.numbers_of("evidence"):
            if earlier <= number:
                _share(origin.file_of("evidence", earlier), self.folder.file_of("evidence", earlier))
        _share(origin.file_of("checkpoints", number), self.folder.file_of("checkpoints", number))

    def _discard_after(self, number: int) -> None:
        """A round counts once its checkpoint stands."""
        lines = [line for line in self.folder.own_rounds() if line["round"] <= number]
        write_atomically(self.folder.path / "rounds.jsonl", _encoded(lines))
        for later in self.folder.numbers_of("evidence"):
            if later > number:
                self.folder.file_of("evidence", later).unlink()

    def append(self, line: Line, evidence: Evidence | None, checkpoint: bytes) -> None:
        """Record a round. `checkpoint` is a packed Checkpoint."""
        number, now = line["round"], time.monotonic()
        line["seconds"], self._last_line_at = round(now - self._last_line_at, 4), now
        if evidence:
            write_atomically(self.folder.file_of("evidence", number), pack(vars(evidence)))
        path = self.folder.path / "rounds.jsonl"
        try:
            with path.open("ab") as file:
                file.write(_encoded([line]))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise FedcoupleError(
                f"Cannot write {path}: {error.strerror}. Earlier rounds are intact."
            ) from error
        write_atomically(self.folder.file_of("checkpoints", number), checkpoint)
        self._kept.append(number)
        self._thin(room=min(MAX_CHECKPOINTS, max(1, int(self._history_bytes // len(checkpoint)))))

    def _thin(self, room: int) -> None:
        """Give up the checkpoint whose loss leaves the smallest gap for its age."""
        kept = self._kept
        while len(kept) > room:
            earlier = [0, *kept]
            costs = [(kept[i + 1] - earlier[i]) / (kept[-1] - kept[i]) ** 0.5 for i in range(len(kept) - 1)]
            at = costs.index(min(costs))
            self.folder.file_of("checkpoints", kept.pop(at)).unlink()

    def complete(self, model: Mapping[str, np.ndarray], banned: Iterable[str]) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in model.items()}
        write_atomically(self.folder.path / "model.safetensors", save(arrays))
        last = self.folder.rounds()[-1]
        summary = {"rounds": last["round"], **{key: last.get(key) for key in ("accuracy", "recall", "f1")}}
        summary |= {key: last[key] for key in ("attack_success", "privacy") if key in last}
        summary["banned"] = sorted(banned)
        if truth := self.folder.about.get("truth"):
            summary["detection"] = detection(self.folder.own_rounds(), summary["banned"], truth["malicious"])
        mark(self.folder, "completed", **summary)

    def close(self) -> None:
        self._lock.release()
