"""The bound on an update's norm."""

import math

import numpy as np

from fedcouple.coupling.robust import middle
from fedcouple.defence.evidence import TINY
from fedcouple.defence.screening.calibration import Calibration

MIN_RATIO = 3.0


def shrinks(norms: np.ndarray, weights: np.ndarray, calibration: Calibration) -> np.ndarray:
    """The factors that bring the norms within a few times the usual, or more for a client with more data."""
    logs = np.log(norms.astype(float) + TINY)
    centre, spread = (value.item() for value in calibration.peers("full norm", logs[:, None]))
    if len(logs) > 2:
        centre = max(centre, logs.min())  # when all updates are larger, the learning rate has changed
    margin = max(3 * spread if math.isfinite(spread) else 0, math.log(MIN_RATIO))
    limits = centre + margin + np.log(np.maximum(weights / middle(weights), 1)) / 2
    return np.exp(np.minimum(limits - logs, 0))
