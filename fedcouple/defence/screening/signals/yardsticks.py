"""An update's pull and shift on each pair of classes, against its sender's past and against its peers."""

from dataclasses import dataclass

import numpy as np

from fedcouple.coupling.pull import pair_contrast
from fedcouple.coupling.robust import MAD_TO_SIGMA, middle
from fedcouple.defence.evidence import TINY, Evidence
from fedcouple.defence.screening.calibration import OFFSETS, Calibration
from fedcouple.defence.screening.signals.pairs import Pairs


@dataclass(frozen=True)
class View:
    """Standard scores by pair against one yardstick, and the difference in balance behind them by class."""

    shift: np.ndarray
    pull: np.ndarray
    balance: np.ndarray
    spread: np.ndarray  # what the shifts were divided by

    @property
    def strength(self) -> np.ndarray:
        return (np.abs(self.shift) + np.maximum(self.pull, 0)) / 2**0.5

    @property
    def shifts(self) -> np.ndarray:
        return np.concatenate([self.shift, -self.shift], axis=1)

    def by_flip(self, per_pull: float, per_shift: float | None = None) -> np.ndarray:
        """Both measures together, and at most these multiples of each."""
        shifts, pulls = self.shifts, np.concatenate([self.pull, self.pull], axis=1)
        scores = np.minimum((shifts + pulls) / 2**0.5, per_pull * np.maximum(pulls, 0))
        return scores if per_shift is None else np.minimum(scores, per_shift * np.maximum(shifts, 0))


def against_own_past(evidence: Evidence, pairs: Pairs, calibration: Calibration) -> View:
    def spread_of(name: str, changes: np.ndarray) -> np.ndarray:
        pooled = changes if pairs.whole else np.sqrt((changes**2).mean(axis=1, keepdims=True))
        return calibration.spread(name, pooled)

    size = calibration.sizes("head norm", evidence.head_norms)
    rise = (evidence.rise - evidence.rise.mean(axis=1, keepdims=True)) / size
    response = evidence.response / size[:, None]
    if pairs.whole:
        # A change of balance moves every row along one direction, and that alone would read as pull.
        along = calibration.mean("balance response", np.einsum("kc,kcd->kd", rise, response), rounds=5)
        along = along / (calibration.mean("balance", np.vecdot(rise, rise), rounds=5) + TINY)
        response -= rise[:, :, None] * along
    pull = -pairs.of(pair_contrast(response))
    pull = pull - calibration.past("pull", pull if pairs.whole else pull.mean(axis=1, keepdims=True))

    balance = rise - calibration.past("rise", rise)
    shift = pairs.gap(balance)
    # Honest clients undo the model's own drift, whether a lurch, poison or their exclusion caused it.
    offsets = np.broadcast_to(evidence.model_offsets, rise.shape)
    repair = pairs.gap(calibration.past(OFFSETS, offsets) - offsets) / size
    unexplained = 1 - np.clip(repair / np.where(shift == 0, 1, shift), 0, 1)
    spread, unrest = spread_of("shift", shift), calibration.unrest
    return View(
        shift / (spread * unrest) * unexplained, pull / (spread_of("pull", pull) * unrest), balance, spread
    )


def against_peers(evidence: Evidence, pairs: Pairs, calibration: Calibration) -> tuple[View, View | None]:
    """The updates and, where all pairs are scored, their senders' pasts.

    Spreads are those between clients, so this says little where they differ much.
    """
    logs = np.log(evidence.head_norms + TINY)[:, None]
    rate = calibration.rate("head norm", logs)
    size = np.exp((logs + rate + calibration.peers("head norm", logs - rate)[0]) / 2)
    rise = (evidence.rise - evidence.rise.mean(axis=1, keepdims=True)) / size
    usual, by_class = calibration.peers("peer rise", rise)
    between = np.hypot(*pairs.ends(by_class))

    def view(rise: np.ndarray, pull: np.ndarray) -> View:
        return View(pairs.gap(rise - usual) / between, pull, rise - usual, between)

    plain = pairs.of(evidence.pull) / size
    pull = plain - middle(plain.T)[:, None]  # what an update does to all pairs alike is no flip
    formerly = None
    if pairs.whole:
        centre, spread = calibration.peers("peer pull", pull)
        before = calibration.past("peer pull", pull)
        # Where clients are all alike, one update strays further than their running means do.
        spread = np.maximum(spread, 0.6 * calibration.spread("peer pull", pull - before))
        pull = (pull - centre) / spread
        formerly = view(calibration.past("peer rise", rise), (before - centre) / spread)
    else:
        pull /= MAD_TO_SIGMA * middle(np.abs(pull).ravel()) + TINY
    return view(rise, np.where(plain > 0, pull, np.minimum(pull, 0))), formerly
