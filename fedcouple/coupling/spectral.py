"""A test for λ-Coupling that needs no labels.

The updates are projected on their top eigenvector and cut in two where that explains most variance.
For one Gaussian population, whatever its covariance, those projections are distributed like a
standardised normal sample, so the statistic's null distribution depends on the sample's size alone.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.linalg import eigh

MIN_UPDATES = 6
NULL_SAMPLES = 1000


@dataclass(frozen=True)
class Split:
    explained: float  # share of the variance along the top eigenvector that lies between the two groups
    share: float  # the smaller group's share of the updates: the estimate of λ
    p_value: float


def _best_cuts(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the variance explained by its best cut, and the number of scores below that cut."""
    count = scores.shape[1]
    centred = np.sort(scores - scores.mean(axis=1, keepdims=True), axis=1)
    smallest = max(2, count // 20)  # one stray update is not a population
    below = np.arange(smallest, count - smallest + 1)
    between = np.cumsum(centred, axis=1)[:, below - 1] ** 2 * (count / (below * (count - below)))
    total = np.maximum(np.einsum("ij,ij->i", centred, centred), np.finfo(scores.dtype).tiny)
    return between.max(axis=1) / total, below[between.argmax(axis=1)]


@lru_cache(maxsize=256)
def _null(count: int) -> np.ndarray:
    samples = np.random.default_rng(count).standard_normal((NULL_SAMPLES, count), dtype=np.float32)
    return np.sort(_best_cuts(samples)[0])


def top_scores(points: np.ndarray) -> np.ndarray:
    """Where each point lies along the top eigenvector, to any scale. Their mean is 0."""
    centred = points.astype(np.float64) - points.mean(axis=0, dtype=np.float64)
    wide = centred.shape[1] >= len(centred)
    gram = centred @ centred.T if wide else centred.T @ centred
    last = len(gram) - 1
    values, vectors = eigh(gram, subset_by_index=(last, last), check_finite=False)
    if not len(values) or values[0] <= 0:
        return np.zeros(len(points))
    return vectors[:, 0] if wide else centred @ vectors[:, 0]


def split(points: np.ndarray) -> Split:
    """How much better the points fall into two groups than one Gaussian population would."""
    count = len(points)
    if count < MIN_UPDATES:
        return Split(explained=0.0, share=0.0, p_value=1.0)
    (explained,), (below,) = _best_cuts(top_scores(points)[None])
    as_extreme = NULL_SAMPLES - np.searchsorted(_null(count), explained)
    return Split(
        explained=float(explained),
        share=float(min(below, count - below) / count),
        p_value=float((as_extreme + 1) / (NULL_SAMPLES + 1)),
    )
