"""Records a run folder for a strategy that runs in somebody else's app."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from fedcouple.defence.evidence import Evidence
from fedcouple.runs.folder import Checkpoint, Line, RunFolder
from fedcouple.runs.lines import line_of
from fedcouple.runs.storage import pack
from fedcouple.runs.writer import RunWriter
from fedcouple.strategies.referee import Referee

ACCURACY_NAMES = ("accuracy", "eval_acc", "eval_accuracy", "test_accuracy", "test_acc", "acc")


def _score(value: Any) -> float | None:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


class Recording:
    """Holds each round back until its evaluation has had the chance to arrive."""

    def __init__(
        self, path: Path | str, referee: Referee, strategy: str, classes: Sequence[str] | None
    ) -> None:
        about = {"classes": list(classes)} if classes else {}
        self._writer = RunWriter(RunFolder.create(path, {"strategy": {"name": strategy}}, **about))
        self._referee = referee
        self._held: tuple[Line, Evidence | None, bytes] | None = None
        self._number = 0

    def hold_round(self) -> None:
        self.flush()
        referee = self._referee
        if result := referee.last_round:
            # Flower counts from 1 again when a strategy is started a second time.
            self._number = number = max(result.number, self._number + 1)
            checkpoint = Checkpoint(number, dict(referee.model), referee.pipeline.state(), [])
            self._held = line_of(result) | {"round": number}, result.evidence, pack(vars(checkpoint))

    def add_scores(self, metrics: Mapping[str, Any] | None) -> None:
        """Take the held round's accuracy and per-class recall from an app's metrics, if it has them."""
        if self._held and metrics:
            line = self._held[0]
            accuracies = (_score(metrics.get(name)) for name in ACCURACY_NAMES)
            line["accuracy"] = next((value for value in accuracies if value is not None), line["accuracy"])
            if isinstance(metrics.get("recall"), list):
                line["recall"] = [_score(value) for value in metrics["recall"]]

    def flush(self) -> None:
        if self._held:
            held, self._held = self._held, None
            self._writer.append(*held)

    def complete(self) -> None:
        self.flush()
        if self._referee.last_round:
            self._writer.complete(self._referee.model, self._referee.banned)
