"""The bounds on an update's norm, and on the step that a few updates may make."""

import math

import numpy as np

from fedcouple.coupling.robust import middle
from fedcouple.defence.evidence import TINY
from fedcouple.defence.rules.base import shares
from fedcouple.defence.screening.calibration import Calibration

MIN_RATIO = 3.0
QUORUM = 0.7  # the share of a round's weight that makes a full step
STANDARD_ERRORS = 2.0  # a mean within this many of 0 is taken for noise


def shrinks(norms: np.ndarray, weights: np.ndarray, calibration: Calibration) -> np.ndarray:
    """The factors that bring the norms within a few times the usual, or more for a client with more data."""
    logs = np.log(norms.astype(float) + TINY)
    centre, spread = (value.item() for value in calibration.peers("full norm", logs[:, None]))
    if len(logs) > 2:
        centre = max(centre, logs.min())  # when all updates are larger, the learning rate has changed
    margin = max(3 * spread if math.isfinite(spread) else 0, math.log(MIN_RATIO))
    limits = centre + margin + np.log(np.maximum(weights / middle(weights), 1)) / 2
    return np.exp(np.minimum(limits - logs, 0))


def damping(sketches: np.ndarray, weights: np.ndarray, factors: np.ndarray) -> float:
    """The factor on the step of a round that has lost much of its weight.

    The mean of the few that are left makes the model lurch, by as much as they disagree.
    """
    kept = float(shares(weights) @ factors)
    if not 0 < kept < QUORUM:
        return 1.0
    parts = shares(weights * factors)
    mean = parts @ sketches
    chance = parts**2 @ ((sketches - mean) ** 2).sum(axis=1) + TINY * (parts.max() == 1)
    noise = min(STANDARD_ERRORS**2 * chance / ((1 - parts @ parts) * (mean @ mean) + TINY), 1)
    return float(1 - noise * (1 - (kept / QUORUM) ** 2))
