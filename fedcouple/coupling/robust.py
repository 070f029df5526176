"""Location and spread that a minority of outliers cannot move."""

import numpy as np

MAD_TO_SIGMA = 1.4826


def middle(values: np.ndarray) -> np.ndarray:
    """The median along the first axis. Sorting beats `np.median` several times over at these sizes."""
    ordered = np.sort(values, axis=0)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def centre_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median, and the σ that the median absolute deviation implies, along the first axis."""
    centre = middle(values)
    return centre, MAD_TO_SIGMA * middle(np.abs(values - centre))
