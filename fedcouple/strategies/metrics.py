"""Clients' metrics made safe to average, and the round's own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.verdicts import Outcome

ABSURD_METRIC = 1e30


def _form(value: Any) -> int | None:
    """−1 for a scalar, the length of a list, or None for what cannot be averaged."""
    if isinstance(value, list):
        return len(value) if all(abs(entry) < ABSURD_METRIC for entry in value) else None
    return -1 if not isinstance(value, int | float) or abs(value) < ABSURD_METRIC else None


def agreed(reports: Sequence[Mapping[str, Any]]) -> list[dict[str, Any] | None]:
    """Each report cut down to the metrics that most of them hold, or None if it lacks one of those."""
    forms = [{(key, _form(value)) for key, value in report.items()} for report in reports]
    votes = Counter(entry for form in forms for entry in form if entry[1] is not None)
    broken = Counter(key for form in forms for key, kind in form if kind is None)
    common = {entry for entry, count in votes.items() if 2 * (count + broken[entry[0]]) > len(reports)}
    keys = sorted({key for key, _ in common})
    return [
        {key: report[key] for key in keys} if common <= form else None
        for report, form in zip(reports, forms, strict=True)
    ]


def shared(reports: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each report cut down to the metrics that all of them hold in one sound form."""
    forms = Counter((key, _form(value)) for report in reports for key, value in report.items())
    keys = [key for (key, form), count in forms.items() if form is not None and count == len(reports)]
    return [{key: report[key] for key in keys} for report in reports]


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
