"""Records a run folder for a strategy that runs in somebody else's app, and resumes from it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from fedcouple.defence.layout import Arrays
from fedcouple.defence.pipeline import RoundResult
from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import Checkpoint, RunFolder
from fedcouple.runs.lines import line_of
from fedcouple.runs.resume import resume_point, rewind
from fedcouple.runs.storage import pack
from fedcouple.runs.writer import RunWriter, claim, mark

ACCURACY_NAMES = ("accuracy", "eval_acc", "eval_accuracy", "test_accuracy", "test_acc", "acc")

# A strategy is never told that it has been given up, so a later one in the process takes its folder over.
_writing: WeakValueDictionary[Path, Recording] = WeakValueDictionary()


def _score(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def scores_in(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The accuracy and the per-class recall among an app's metrics, if it has them."""
    scores: dict[str, Any] = {}
    accuracies = [_score(metrics.get(name)) for name in ACCURACY_NAMES]
    if known := [value for value in accuracies if value is not None]:
        scores["accuracy"] = known[0]
    if isinstance(metrics.get("recall"), list):
        scores["recall"] = [_score(value) for value in metrics["recall"]]
    return scores


def same_arrays(one: Arrays, other: Arrays) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


class Recording:
    """A new run folder, or one that such a strategy wrote before."""

    def __init__(self, path: Path | str, strategy: str, classes: Sequence[str] | None) -> None:
        self._writer: RunWriter | None = None
        if (Path(path) / "run.json").exists():
            self.folder = RunFolder(path)
            if self.folder.recorded_settings().keys() != {"strategy"}:
                raise FedcoupleError(f"{path} holds a run of the fedcouple command. Choose another folder.")
            resume_point(self.folder)  # raises if there is nothing to resume from
        else:
            about = {"classes": list(classes)} if classes else {}
            self.folder = RunFolder.create(path, {"strategy": {"name": strategy}}, **about)
            self.open()

    def adopted(self, strategy: str, classes: Sequence[str] | None) -> Self:
        """For a folder that a host made before it knew the strategy."""
        self.open()
        self.folder.change_settings({"strategy": {"name": strategy}})
        if classes:
            self.folder.describe(classes=list(classes))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}  # it holds a lock

    def open(self) -> int:
        """Take the folder, if need be. Returns its last round."""
        if self._writer is None:
            if earlier := _writing.get(path := self.folder.path.resolve()):
                earlier.close()
            with claim(self.folder):
                self._last = resume_point(self.folder)
                rewind(self.folder, self._last)
                mark(self.folder, "running")
            self._writer, _writing[path] = RunWriter(self.folder), self
        return self._last

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def has_model(self, model: Arrays) -> bool:
        """Whether this is the model of one of the checkpoints."""
        for number in reversed(self.folder.numbers_of("checkpoints")):
            kept = checkpoint.model if (checkpoint := self.folder.checkpoint(until=number)) else {}
            if same_arrays(kept, model):
                return True
        return False

    def append(
        self, result: RoundResult, scores: Mapping[str, Any], model: Arrays, state: dict[str, Any]
    ) -> None:
        if self.open() < result.number and self._writer:
            checkpoint = Checkpoint(result.number, dict(model), state, [])
            self._writer.append(line_of(result) | dict(scores), result.evidence, pack(vars(checkpoint)))
            self._last = result.number

    def complete(self, model: Arrays, banned: Iterable[str]) -> None:
        if self.open() and self._writer:
            self._writer.complete(model, banned)
        self.close()
