"""Clients' metrics made safe to average, and the round's own."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.verdicts import Outcome
from fedcouple.strategies.intake import Submission

logger = logging.getLogger("flwr")

ABSURD_METRIC = 1e30
SCALAR, TEXT = -1, -2

Report = Mapping[str, Any]


def _length(value: Any) -> int:
    if isinstance(value, list):
        return len(value) if all(isinstance(entry, int | float) for entry in value) else TEXT
    return SCALAR if isinstance(value, int | float) else TEXT


def common(reports: Sequence[Report]) -> dict[str, int]:
    """The metrics that most reports hold, each with its usual length."""
    votes = Counter((key, _length(value)) for report in reports for key, value in report.items())
    return {key: length for (key, length), count in votes.items() if 2 * count > len(reports)}


def _fits(report: Report, key: str, length: int) -> bool:
    return key in report and _length(report[key]) == length


def _is_sound(value: Any) -> bool:
    entries = value if isinstance(value, list) else [value]
    return all(abs(entry) < ABSURD_METRIC for entry in entries if isinstance(entry, int | float))


def _mean(pairs: Sequence[tuple[float, float]]) -> float:
    pairs = [(value, weight) for value, weight in pairs if abs(value) < ABSURD_METRIC]
    return sum(v * w for v, w in pairs) / sum(w for _, w in pairs) if pairs else math.nan


def averages(reports: Sequence[Report], weights: Sequence[float]) -> dict[str, Any]:
    """Each common metric's weighted mean, over the reports in which it is a finite number."""
    means: dict[str, Any] = {}
    for key, length in common(reports).items():
        held = [(r[key], weight) for r, weight in zip(reports, weights, strict=True) if _fits(r, key, length)]
        if length == SCALAR:
            means[key] = _mean(held)
        elif length != TEXT:
            means[key] = [_mean([(values[at], weight) for values, weight in held]) for at in range(length)]
    return means


def bounded_figures(submissions: Sequence[Submission], reported: Collection[str]) -> dict[str, Any]:
    """Where a claim was cut, the reported metrics once more: as means under the bounded weights."""
    if all(submission.weight >= submission.claim for submission in submissions):
        return {}
    means = averages([s.metrics for s in submissions], [s.weight for s in submissions])
    return {f"bounded-{key}": value for key, value in means.items() if key in reported}


def refuse_empty_reports(submissions: Sequence[Submission]) -> None:
    """Rejects each evaluation that has no usable value for any of the metrics that the others have."""
    keys = common([submission.metrics for submission in submissions])
    usable = [
        any(_fits(s.metrics, key, n) and (n >= 0 or _is_sound(s.metrics[key])) for key, n in keys.items())
        for s in submissions
    ]
    for submission, has_any in zip(submissions, usable, strict=True):
        if any(usable) and not has_any:
            submission.refuse("its metrics are missing, misshapen or not finite")


def conformed(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """The common metrics alone. A value that is missing or unsound becomes the others' median."""
    filled: list[dict[str, Any]] = [{} for _ in reports]
    for key, length in common(reports).items():
        fitting = [report[key] for report in reports if _fits(report, key, length)]
        usual = (
            fitting[0] if length == TEXT else statistics.median_low([*filter(_is_sound, fitting)] or fitting)
        )
        for report, values in zip(reports, filled, strict=True):
            values[key] = report[key] if _fits(report, key, length) and _is_sound(report[key]) else usual
    return filled


def call_as_sent[Figures](
    function: Callable[[Sequence[Submission]], Figures], submissions: Sequence[Submission]
) -> Figures:
    """Calls the app's own function. If it fails, once more without the replies unlike the others."""
    try:
        return function(submissions)
    except Exception as error:
        reports = [submission.metrics for submission in submissions]
        usual = [
            s for s, alike in zip(submissions, conformed(reports), strict=True) if alike == dict(s.metrics)
        ]
        if not 0 < len(usual) < len(submissions):
            raise
        logger.warning("The metrics function raised %r. Trying without the unusual replies.", error)
        return function(usual)


def round_metrics(result: RoundResult) -> dict[str, int | float]:
    counts = Counter(verdict.outcome for verdict in result.verdicts)
    metrics: dict[str, int | float] = {f"updates-{outcome}": counts[outcome] for outcome in Outcome}
    if result.coupling:
        metrics["coupled"] = int(result.coupling.coupled)
        metrics["coupling-p-value"] = result.coupling.p_value
        metrics["coupling-lambda"] = result.coupling.share
    if result.privacy and result.privacy.epsilon is not None:
        metrics["nominal-epsilon" if result.privacy.nominal else "epsilon"] = result.privacy.epsilon
        metrics["delta"] = result.privacy.delta
    return metrics
