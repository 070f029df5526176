"""A sweep's heat map, and the paper's scatter plots of its cells."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from fedcouple.coupling.clusters import project
from fedcouple.studies.study import Result
from fedcouple.studies.tables import Table

MAX_LABELLED = 600  # entries; larger maps show colours alone
MAX_PANELS = 24
_plain_text = mpl.rc_context({"text.parse_math": False})


@_plain_text
def draw_heat_map(path: Path, title: str, table: Table) -> None:
    entries = [[table.entries.get((row, column)) for column in table.columns] for row in table.rows]
    means = np.array([[entry and entry.mean for entry in row] for row in entries], float)
    size = (min(4 + 1.5 * len(table.columns), 40), min(1.6 + 0.36 * len(table.rows), 40))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(means, aspect="auto", cmap="viridis")
    figure.colorbar(image, label=table.title)
    axes.set_title(title)
    if means.size <= MAX_LABELLED:
        axes.set_xticks(range(len(table.columns)), table.columns, rotation=20, ha="right")
        axes.set_yticks(range(len(table.rows)), table.rows)
        for (y, x), mean in np.ndenumerate(means):
            colour = "white" if np.ma.filled(image.norm(mean), 1) < 0.6 else "black"
            axes.text(
                x,
                y,
                table.text(table.rows[y], table.columns[x]),
                ha="center",
                va="center",
                color=colour,
                size=8,
            )
    figure.savefig(path, dpi=110)


@_plain_text
def draw_scatter(path: Path, title: str, results: Sequence[Result]) -> None:
    """For each cell, PCA of the victim's output row over the window: by the truth, and by KMeans."""
    shown = [(r.cell, r.run) for r in results if r.run and len(r.run.recent_rows[0])][:MAX_PANELS]
    figure = Figure(figsize=(1 + 3.2 * len(shown), 6.4), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(2, max(len(shown), 1), squeeze=False)
    for (cell, run), (above, below) in zip(shown, panels.T, strict=False):
        rows, poisoned = run.recent_rows
        points = project(rows)
        above.set_title(", ".join(label for label in (cell.row, cell.column) if label), size=9)
        views = (
            (above, poisoned, ("honest", "poisoned")),
            (below, run.clusters, ("larger cluster", "smaller cluster")),
        )
        for axes, groups, names in views:
            for group, style in enumerate(({"color": "#E69F00"}, {"color": "#0072B2", "marker": "x"})):
                axes.scatter(*points[groups == group].T, s=18, label=names[group], **style)
            axes.legend(fontsize=7)
    figure.savefig(path, dpi=110)
