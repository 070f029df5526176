"""Moves weight from the updates that raise the loss on the server's examples to those that lower it.

So few examples are also improved on by chance. New weights therefore apply only in a round in which they
beat the plain ones across the examples, and they are bounded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedcouple.defence.evidence import TINY

MEMORY = 0.6  # the weight of a client's earlier harm against its latest
CARRIED = 0.5  # the part of a client's log-weight that its next round starts from
STEPS = 1, 2, 4  # in log-weight, for the update that matters most
LEAST, MOST = 1 / 8, 3.0  # times an update's share
# The gain that new weights must show, in standard errors: as a rule, and while an update looks like poison.
SIGNIFICANCE, ALERTED_SIGNIFICANCE, ALERT_FADING = 2.7, 0.5, 0.85
FEWEST, MARGIN = 10, 0.015  # with fewer examples, this share of the cost stands for a standard error
SUSPECT, POISONOUS = (0.17, 0.65), (0.25, 0.75)  # harm and focus
EXAMPLES = 100  # for which those hold: with fewer, chance alone shows more harm
EVEN = 1 / 3  # the power of a cost under which no few examples outweigh the rest


@dataclass
class Record:
    """Fading means for one client."""

    harm: float = 0.0  # to the mean example, as a share of what an update usually does to one
    focus: float = 0.0  # the share of the harm that falls on a seventh of the examples
    log_weight: float = 0.0
    help: float = 0.0  # what letting it in would have gained while it was in doubt

    def add(self, effects: np.ndarray, scale: float) -> None:
        harmful = np.sort(effects.clip(min=0))
        focus = harmful[-(len(effects) // 7 or 1) :].sum() / (harmful.sum() + TINY)
        self.harm += (1 - MEMORY) * float(effects.mean() / scale - self.harm)
        self.focus += (1 - MEMORY) * float(focus - self.focus)

    def exceeds(self, harm: float, focus: float, examples: int) -> bool:
        """A site with other inputs harms all examples a little. Poison harms a few, round after round."""
        return self.harm > harm * max(EXAMPLES / examples, 1) ** 0.5 and self.focus > focus


@dataclass(frozen=True)
class Trial:
    """One round. Arrays have an entry for each update."""

    records: Sequence[Record]
    tried: list[int]
    shares: np.ndarray
    least: np.ndarray
    most: np.ndarray
    costs: Callable[[np.ndarray], np.ndarray]  # from a factor on each share to each example's cost
    plain: np.ndarray  # the costs where every factor is 1

    def factors(self, log_weights: np.ndarray) -> np.ndarray:
        """Within the bounds, and very nearly keeping the sum of the shares."""
        factors = np.exp(log_weights)
        for _ in range(3):
            factors = (factors / (factors @ self.shares)).clip(self.least, self.most)
        return factors


def _slope(trial: Trial, factors: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Record what more weight for each tried update does. Returns their harms, the greatest being 1."""
    rows = np.arange(len(factors))
    effects = np.array([trial.costs(factors + (rows == row)) - costs for row in trial.tried])
    if len(trial.tried) < np.count_nonzero(trial.least < 1):
        effects -= np.median(effects, axis=0)  # so that waiting for a turn costs nothing
    rounding = 1e-5 * costs.mean() + TINY
    energies = (effects**2).mean(axis=1)
    for row, effect, energy in zip(trial.tried, effects, energies, strict=True):
        trial.records[row].add(effect, math.sqrt((energy + energies.mean()) / 2) + rounding)
    slope = np.zeros(len(factors))
    slope[trial.tried] = [trial.records[row].harm for row in trial.tried]
    return slope / max(np.abs(slope).max(), 0.01)


def _margins(plain: np.ndarray, outcomes: np.ndarray, standard_errors: float) -> np.ndarray:
    """What each outcome gains on the mean example, beyond so many standard errors."""
    gains = plain - outcomes
    errors = gains.std(axis=1) / len(plain) ** 0.5 if len(plain) >= FEWEST else MARGIN * plain.mean()
    return np.asarray(gains.mean(axis=1) - standard_errors * errors)


def reweigh(trial: Trial, alert: float) -> tuple[np.ndarray, float]:
    """A step of mirror descent from the last round's weights. Returns the factors and the next `alert`."""
    records, plain = trial.records, trial.plain
    start = CARRIED * np.array([record.log_weight for record in records])
    costs = trial.costs(trial.factors(start)) if start.any() else plain
    slope = _slope(trial, trial.factors(start), costs)
    many = len(plain) >= FEWEST  # one loss cannot show on which examples the harm falls
    alert = max(
        ALERT_FADING * alert, many and any(record.exceeds(*SUSPECT, len(plain)) for record in records)
    )

    options = [(start - step * slope).clip(math.log(LEAST), math.log(MOST)) for step in STEPS]
    outcomes = np.array([*(trial.costs(trial.factors(option)) for option in options), costs])
    margins = _margins(plain, outcomes, SIGNIFICANCE + alert * (ALERTED_SIGNIFICANCE - SIGNIFICANCE))
    poisonous = np.array([many and record.exceeds(*POISONOUS, len(plain)) for record in records])
    if many and not poisonous.any():
        # Under skew, the worst examples can also be helped at the expense of honest sites' classes.
        margins *= _margins(plain**EVEN, outcomes**EVEN, 1) > 0
    chosen = [*options, start][margins.argmax()] if margins.max() > 0 else start
    for record, log_weight in zip(records, chosen.tolist(), strict=True):
        record.log_weight = log_weight
    if margins.max() <= 0:
        return np.ones(len(records)), alert
    factors = trial.factors(chosen)
    return np.where(poisonous & (factors < 2 * LEAST), 0, factors), alert
