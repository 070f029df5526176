"""Each defence's harm and protection over all federations, with 95% intervals, as a table and a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from fedcouple.studies.wild.study import Row

HARMFUL = 0.1  # the recall that an attack must cost undefended to count
A_POINT = 0.01
UNDEFENDED = "none"
LOSING, LATE = "Clean: lose over a point", "Recall lost, late attack"


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    form: str

    def __str__(self) -> str:
        return f"{self.value:{self.form}} ({self.low:{self.form}} to {self.high:{self.form}})"


Summary = dict[str, dict[str, Estimate | None]]  # by defence and figure


def share(flags: Sequence[bool]) -> Estimate | None:
    """With Wilson's interval."""
    if not flags:
        return None
    interval = stats.binomtest(sum(flags), len(flags)).proportion_ci(method="wilson")
    return Estimate(sum(flags) / len(flags), interval.low, interval.high, ".1%")


def mean(values: Sequence[float], form: str = ".3f", least: float = -1) -> Estimate | None:
    """With Student's interval."""
    if len(values) < 2:
        return None
    centre, margin = float(np.mean(values)), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Estimate(centre, max(centre - margin, least), centre + margin, form)


def _losses(rows: Sequence[Row], key: str) -> dict[str, Estimate | None]:
    harmful = [row for row in rows if row["undefended"] > HARMFUL]
    return {
        LATE: mean([row[key] for row in harmful if row["start"] > 1]),
        "Recall lost, from round 1": mean([row[key] for row in harmful if row["start"] == 1]),
    }


def summarise(rows: Sequence[Row]) -> Summary:
    """A defence is scored on the federations that it can run on."""
    summary = {UNDEFENDED: _losses(list({row["seed"]: row for row in rows}.values()), "undefended")}
    for name in dict.fromkeys(row["defence"] for row in rows):
        own = [row for row in rows if row["defence"] == name and "error" not in row]
        summary[name] = {
            "Clean: a ban or an accusing audit": share([row["accused_when_clean"] > 0 for row in own]),
            LOSING: share([row["accuracy_lost"] > A_POINT for row in own]),
            "Clean: updates kept out": mean([row["kept_out"] for row in own], ".2%", least=0),
            "Attacked: an honest ban": share([row["banned_under_attack"] > 0 for row in own]),
            **_losses(own, "recall_lost"),
        }
    return summary


def grid(summary: Summary) -> list[list[str]]:
    figures = list(summary[next(reversed(summary))])
    body = [[name, *(str(own.get(figure) or "") for figure in figures)] for name, own in summary.items()]
    return [["Defence", *figures], *body]


def draw(path: Path, summary: Summary) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, own in summary.items():
        harm, loss = own.get(LOSING) or Estimate(0, 0, 0, ""), own[LATE]
        if loss:
            up, across = ([[max(e.value - e.low, 0)], [max(e.high - e.value, 0)]] for e in (loss, harm))
            axes.errorbar(
                harm.value, loss.value, up, across, fmt="o", capsize=2, label=name.replace("$", r"\$")
            )
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set_xlabel("Harm: clean federations that lose over a point of accuracy")
    axes.set_ylabel("Recall lost to a late attack")
    axes.set_title("Lower and further left is better. Bars are 95% intervals.")
    if axes.containers:
        figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)
