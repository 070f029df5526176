"""The report's line charts, as SVG whose labels stay text."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcouple.defence.watch import LEVEL
from fedcouple.report.record import Record

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
INK, FAINT = "#1c2430", "#c9ced6"
MAX_POINTS = 400  # of each faint line
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a class may be called "$5"
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a93a0",
    "legend.frameon": False,
}


def _axes(label: str, last_round: int, size: tuple[float, float]) -> Axes:
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set(xlabel="Round", ylabel=label, xlim=(0.5, last_round + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(axis="y", color="#eceef1")
    return axes


def _draw(axes: Axes, numbers: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    known = ~np.isnan(values)
    if known.any():
        marker = "o" if known.sum() < 3 else ""
        # A leading underscore would hide a name from the legend.
        label = label and " " + label[:48]
        axes.plot(numbers[known], values[known], label=label, marker=marker, **style)


def _mark_onset(axes: Axes, record: Record) -> None:
    if record.onset:
        span = record.onset - 0.5, record.audit.rounds + 0.5
        axes.axvspan(*span, color=COLOURS[0], alpha=0.07, linewidth=0, label="Since the attack began")


def _svg(axes: Axes, columns: int = 4) -> Markup:
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper left", ncols=columns)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the browser has the missing glyphs
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Matplotlib has escaped every label. Its style sheet would apply to the whole page.
    return Markup(re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.S))


@mpl.rc_context(STYLE)
def recall_chart(record: Record) -> Markup | None:
    if np.isnan(record.accuracy).all() and np.isnan(record.recall).all():
        return None
    classes, victims = record.recall.shape[1], record.victims[: len(COLOURS)]
    axes = _axes("Recall" if classes else "Accuracy", record.audit.rounds, (10.5, 2.9))
    step = -(-len(record.numbers) // MAX_POINTS)
    others = [c for c in record.classes_shown(classes) if c not in victims]
    for c in others:
        label = ("Other classes" if victims else "Each class") if c == others[0] else ""
        _draw(axes, record.numbers[::step], record.recall[::step, c], label, color=FAINT, linewidth=0.7)
    _draw(axes, record.numbers, record.accuracy, "Accuracy", color=INK, linewidth=1.4)
    for c, colour in zip(victims, COLOURS, strict=False):
        _draw(axes, record.numbers, record.recall[:, c], record.name_of(c), color=colour, linewidth=2)
    _draw(axes, record.numbers, record.series("attack_success"), "Backdoor success", color=COLOURS[3])
    _mark_onset(axes, record)
    scored = ~(np.isnan(record.accuracy) & np.isnan(record.recall).all(axis=1))
    axes.set_xlim(left=record.numbers[scored][0] - 0.5)
    if not (record.accuracy > 1).any():  # somebody else's app may count in percent
        axes.set_ylim(-0.02, 1.02)
    return _svg(axes, 5)


@mpl.rc_context(STYLE)
def coupling_chart(record: Record) -> Markup | None:
    explained = record.series("coupling", "explained")
    if np.isnan(explained).all():
        return None
    axes = _axes("Variance between the two groups", record.audit.rounds, (5.2, 3.2))
    _draw(axes, record.numbers, explained, color=INK, linewidth=1)
    coupled = record.series("coupling", "coupled") == 1
    label = f"Two populations (p ≤ {LEVEL})"
    axes.plot(record.numbers[coupled], explained[coupled], "o", color=COLOURS[0], markersize=3, label=label)
    _mark_onset(axes, record)
    axes.set_ylim(0, 1.02)
    return _svg(axes, 2)


@mpl.rc_context(STYLE)
def epsilon_chart(record: Record) -> Markup | None:
    epsilon = record.series("privacy", "epsilon")
    if np.isnan(epsilon).all():
        return None
    axes = _axes("ε", record.audit.rounds, (5.2, 3.2))
    _draw(axes, record.numbers, epsilon, color=COLOURS[1])
    axes.set_ylim(bottom=0)
    return _svg(axes)


@mpl.rc_context(STYLE)
def comparison_charts(records: Sequence[Record]) -> dict[str, Markup]:
    """Accuracy, and the recall of the first class that any of the runs saw flipped, by caption."""
    scores = {"Accuracy": [record.accuracy for record in records]}
    if attacked := next((record for record in records if record.victims), None):
        victim = attacked.victims[0]
        scores[f"Recall of {attacked.name_of(victim)}"] = [
            record.recall[:, victim]
            if record.audit.classes == attacked.audit.classes and victim < record.recall.shape[1]
            else record.accuracy * np.nan
            for record in records
        ]
    charts = {}
    for label, series in scores.items():
        if not np.isnan(np.concatenate(series)).all():
            size = 5.2, 3.0 + 0.1 * len(records)
            axes = _axes(label[:48], max(record.audit.rounds for record in records), size)
            for at, (record, values) in enumerate(zip(records, series, strict=True)):
                dashes = ("-", "--", ":")[at // len(COLOURS) % 3]
                colour = COLOURS[at % len(COLOURS)]
                _draw(axes, record.numbers, values, record.title, color=colour, linestyle=dashes)
            charts[label] = _svg(axes, 2)
    return charts
