"""Appends rounds to a run folder so that a kill at any moment loses at most the round in flight."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import save

from fedcouple.defence.evidence import Evidence
from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import FORMAT, Line, RunFolder
from fedcouple.runs.lines import detection, encoded
from fedcouple.runs.storage import pack, share, write_atomically, write_json

HISTORY_MEGABYTES = 256.0
MAX_CHECKPOINTS = 256
EVIDENCE_MEGABYTES = 4096.0  # about a million updates with 10 classes


@contextlib.contextmanager
def claim(folder: RunFolder) -> Iterator[None]:
    """The right to write to a run, until the block or the process ends."""
    lock = FileLock(folder.path / ".lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=5)  # a killed command's processes take a moment to go
    except Timeout:
        raise FedcoupleError(f"Another process is still writing to {folder.path}.") from None
    except OSError as error:
        raise FedcoupleError(f"Cannot write to {folder.path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def mark(folder: RunFolder, status: str, **details: Any) -> None:
    write_json(folder.path / "summary.json", {"format": FORMAT, "status": status, **details})


@contextlib.contextmanager
def recording_failure(*outs: Path) -> Iterator[None]:
    """Mark these runs failed if the block raises, but not one that has ended or is another command's."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, FedcoupleError) else f"{type(error).__name__}: {error}"
        for out in outs:
            with contextlib.suppress(FedcoupleError), claim(folder := RunFolder(out)):  # the disk may be full
                if folder.summary()["status"] == "running":
                    mark(folder, "failed", error=cause)
        raise


class _EvidenceLimit:
    """Keeps the earliest rounds in one half of the room, and the latest in the rest.

    The audit learns what is normal from the first, and the last show what is going on now.
    """

    def __init__(self, folder: RunFolder, room: float) -> None:
        self._folder, self._room, self._used = folder, room, 0
        self._latest: deque[tuple[int, int]] = deque()  # rounds with their sizes
        for number in folder.numbers_of("evidence"):
            self._count(number)

    def _count(self, number: int) -> None:
        size = self._folder.file_of("evidence", number).stat().st_size
        self._used += size
        if self._used > self._room / 2 or self._latest:
            self._latest.append((number, size))

    def add(self, number: int) -> None:
        self._count(number)
        while self._used > self._room and len(self._latest) > 1:
            oldest, size = self._latest.popleft()
            ends = [*self._folder.about.get("evidence_deleted", ()), oldest]
            self._folder.describe(evidence_deleted=[min(ends), max(ends)])
            self._folder.file_of("evidence", oldest).unlink(missing_ok=True)
            self._used -= size


class RunWriter:
    """Writes to a new run folder, or to one that `rewind` has made ready.

    `history_megabytes` is the room for checkpoints. Evidence gets as much, or EVIDENCE_MEGABYTES if more.
    """

    def __init__(self, folder: RunFolder, history_megabytes: float = HISTORY_MEGABYTES) -> None:
        self.folder = folder
        self._history_bytes = history_megabytes * 2**20
        with contextlib.ExitStack() as held:
            held.enter_context(claim(folder))
            if (origin := folder.about.get("origin")) and not folder.numbers_of("checkpoints"):
                self._inherit(RunFolder(origin["path"]), origin["round"])
            self._evidence_limit = _EvidenceLimit(folder, max(EVIDENCE_MEGABYTES, history_megabytes) * 2**20)
            self._lock = held.pop_all()
        self._kept = folder.numbers_of("checkpoints")
        self._last_line_at = time.monotonic()

    def _inherit(self, origin: RunFolder, number: int) -> None:
        origin.checkpoint(number)  # raises if it is damaged or gone
        lines = [line for line in origin.rounds() if line["round"] <= number]
        write_atomically(self.folder.path / "inherited.jsonl", encoded(lines))
        for earlier in origin.numbers_of("evidence"):
            if earlier <= number:
                share(origin.file_of("evidence", earlier), self.folder.file_of("evidence", earlier))
        if (deleted := origin.about.get("evidence_deleted")) and deleted[0] <= number:
            self.folder.describe(evidence_deleted=[deleted[0], min(deleted[1], number)])
        share(origin.file_of("checkpoints", number), self.folder.file_of("checkpoints", number))

    def append(self, line: Line, evidence: Evidence | None, checkpoint: bytes) -> None:
        """Record a round. `checkpoint` is a packed Checkpoint."""
        number, now = line["round"], time.monotonic()
        line["seconds"], self._last_line_at = round(now - self._last_line_at, 4), now
        if evidence:
            write_atomically(self.folder.file_of("evidence", number), pack(vars(evidence)))
        path = self.folder.path / "rounds.jsonl"
        try:
            with path.open("ab") as file:
                file.write(encoded([line]))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise FedcoupleError(f"Cannot write {path}: {error.strerror}.") from error
        write_atomically(self.folder.file_of("checkpoints", number), checkpoint)
        self._kept.append(number)
        self._thin(room=min(MAX_CHECKPOINTS, max(1, int(self._history_bytes // len(checkpoint)))))
        if evidence:
            self._evidence_limit.add(number)

    def _thin(self, room: int) -> None:
        """Give up the checkpoint whose loss leaves the smallest gap for its age."""
        kept = self._kept
        while len(kept) > room:
            earlier = [0, *kept]
            costs = [(kept[i + 1] - earlier[i]) / (kept[-1] - kept[i]) ** 0.5 for i in range(len(kept) - 1)]
            at = costs.index(min(costs))
            self.folder.file_of("checkpoints", kept.pop(at)).unlink(missing_ok=True)

    def complete(self, model: Mapping[str, np.ndarray], banned: Iterable[str]) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in model.items()}
        write_atomically(self.folder.path / "model.safetensors", save(arrays))
        last = self.folder.rounds()[-1]
        summary = {"rounds": last["round"], **{key: last.get(key) for key in ("accuracy", "recall", "f1")}}
        summary |= {key: last[key] for key in ("metrics", "attack_success", "privacy") if key in last}
        summary["banned"] = sorted(banned)
        if truth := self.folder.about.get("truth"):
            summary["detection"] = detection(self.folder.own_rounds(), summary["banned"], truth["malicious"])
        mark(self.folder, "completed", **summary)

    def close(self) -> None:
        self._lock.close()
