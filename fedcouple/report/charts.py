"""The report's line charts, as SVG whose labels stay text."""

import io
import re
import warnings
from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcouple.defence.watch import LEVEL
from fedcouple.report.record import Record

# Okabe and Ito's colours, which colour-blind readers can tell apart. Red is kept for attacks.
RED, BLUE, GREEN, PINK, ORANGE, SKY = "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
INK, GREY, FAINT = "#1c2430", "#8a93a0", "#c9ced6"
VICTIM_COLOURS = (RED, BLUE, GREEN, ORANGE, SKY)
UNATTACKED, DEFENDED, POISONED = (GREEN, INK, GREY), (BLUE, SKY, "#5b3f9e"), (RED, ORANGE, PINK)
MAX_POINTS = 400  # of each faint line
# In the SVG's own units. The style sheet shows a chart at about this width, so that its text stays legible.
WIDE, NARROW, HEIGHT, FONT = 900, 380, 230, 12
MAX_LABEL = 36  # characters that fit across a narrow chart
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a class may be called "$5"
    "font.size": FONT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.3,
}


def _shortened(name: str, length: int) -> str:
    """Without its middle, since names often differ only at one end."""
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"


def _axes(label: str, last_round: int, width: int = NARROW) -> Axes:
    axes = Figure(figsize=(width / 72, HEIGHT / 72), layout="constrained").subplots()
    axes.set(xlabel="Round", ylabel=_shortened(label, 26), xlim=(0.5, last_round + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(axis="y", color="#eceef1")
    return axes


def _draw(axes: Axes, numbers: np.ndarray, values: np.ndarray, label: str = "", **style: Any) -> None:
    known = ~np.isnan(values)
    if known.any():
        marker = "o" if known.sum() < 3 else ""
        # A leading underscore would hide a name from the legend.
        label = label and " " + _shortened(label, MAX_LABEL)
        axes.plot(numbers[known], values[known], label=label, marker=marker, **style)


def _mark_onset(axes: Axes, record: Record) -> None:
    if record.onset:
        span = record.onset - 0.5, record.audit.rounds + 0.5
        axes.axvspan(*span, color=RED, alpha=0.07, linewidth=0, label="Since the attack began")


def _add_legend(figure: Figure) -> None:
    """In as many columns as fit, above the axes, which keep their height."""
    for columns in range(min(5, len(figure.axes[0].get_legend_handles_labels()[0])), 0, -1):
        legend = figure.legend(loc="outside upper left", ncols=columns)
        box = legend.get_window_extent()
        if columns == 1 or box.width < 0.95 * figure.bbox.width:
            figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)
            return
        legend.remove()


def _svg(axes: Axes) -> Markup:
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the browser has the missing glyphs
        _add_legend(figure)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Matplotlib has escaped every label. Its style sheet would apply to the whole page.
    return Markup(re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.S))


@mpl.rc_context(STYLE)
def recall_chart(record: Record, width: int) -> Markup | None:
    if np.isnan(record.accuracy).all() and np.isnan(record.recall).all():
        return None
    classes, victims = record.recall.shape[1], record.victims[: len(VICTIM_COLOURS)]
    axes = _axes("Recall" if classes else "Accuracy", record.audit.rounds, width)
    step = -(-len(record.numbers) // MAX_POINTS)
    others = [c for c in record.classes_shown(classes) if c not in victims]
    for c in others:
        label = ("Other classes" if victims else "Each class") if c == others[0] else ""
        _draw(axes, record.numbers[::step], record.recall[::step, c], label, color=FAINT, linewidth=0.7)
    _draw(axes, record.numbers, record.accuracy, "Accuracy", color=INK, linewidth=1.4)
    for c, colour in zip(victims, VICTIM_COLOURS, strict=False):
        _draw(axes, record.numbers, record.recall[:, c], record.name_of(c), color=colour, linewidth=2)
    _draw(axes, record.numbers, record.series("attack_success"), "Backdoor success", color=PINK)
    _mark_onset(axes, record)
    scored = ~(np.isnan(record.accuracy) & np.isnan(record.recall).all(axis=1))
    axes.set_xlim(left=record.numbers[scored][0] - 0.5)
    if not (record.accuracy > 1).any():  # somebody else's app may count in percent
        axes.set_ylim(-0.02, 1.02)
    return _svg(axes)


@mpl.rc_context(STYLE)
def metric_chart(record: Record, name: str) -> Markup:
    axes = _axes(name, record.audit.rounds)
    _draw(axes, record.numbers, record.metrics[name], color=INK, linewidth=1.4)
    _mark_onset(axes, record)
    return _svg(axes)


@mpl.rc_context(STYLE)
def coupling_chart(record: Record) -> Markup | None:
    explained = record.series("coupling", "explained")
    if np.isnan(explained).all():
        return None
    axes = _axes("Variance between groups", record.audit.rounds)
    _draw(axes, record.numbers, explained, color=INK, linewidth=1)
    coupled = record.series("coupling", "coupled") == 1
    label = f"Two populations (p ≤ {LEVEL})"
    axes.plot(record.numbers[coupled], explained[coupled], "o", color=BLUE, markersize=4, label=label)
    _mark_onset(axes, record)
    axes.set_ylim(0, 1.02)
    return _svg(axes)


@mpl.rc_context(STYLE)
def epsilon_chart(record: Record) -> Markup | None:
    epsilon = record.series("privacy", "epsilon")
    if np.isnan(epsilon).all():
        return None
    axes = _axes("Nominal ε" if record.privacy and record.privacy["nominal"] else "ε", record.audit.rounds)
    _draw(axes, record.numbers, epsilon, color=BLUE)
    axes.set_ylim(bottom=0)
    return _svg(axes)


def _palette(record: Record) -> tuple[str, str, str]:
    kept_out, let_in = record.to_named.kept_out, record.to_named.sent - record.to_named.kept_out
    if record.truth:  # an attack that the audit missed is no clean run
        _, kept_out, _, let_in = record.detection[0]
    if not kept_out + let_in:
        return UNATTACKED
    return DEFENDED if kept_out >= let_in or record.banned else POISONED


@mpl.rc_context(STYLE)
def comparison_chart(records: Sequence[Record], label: str, series: Sequence[np.ndarray]) -> Markup:
    axes = _axes(label, max(record.audit.rounds for record in records))
    dashes = ("-", "--", ":", "-.")
    styles = {palette: cycle(product(dashes, palette)) for palette in (DEFENDED, POISONED)}
    # Dashed and on top, or a defence that matches it would hide it.
    styles[UNATTACKED] = cycle(product(dashes[1:], UNATTACKED))
    for record, values in zip(records, series, strict=True):
        dash, colour = next(styles[_palette(record)])
        _draw(
            axes, record.numbers, values, record.title, color=colour, linestyle=dash, zorder=2 + (dash != "-")
        )
    return _svg(axes)
