"""Averages, in each coordinate, a run of the updates' sorted values, and counts whose values those were."""

from collections.abc import Callable
from functools import cache

import numpy as np

from fedcouple.defence.updates import Updates

NETWORK_UP_TO = 32  # updates; with more, sorting each column is quicker
CHUNK_VALUES = 1 << 17  # stays in the cache


@cache
def _comparisons(count: int) -> list[tuple[int, int]]:
    """Batcher's merge-exchange network: the pairs of rows to put in order, one after another."""
    pairs: list[tuple[int, int]] = []
    powers = [1 << bit for bit in reversed(range((count - 1).bit_length()))]
    for power in powers:
        passes = [(power, 0), *((larger - power, power) for larger in powers if larger > power)]
        for gap, phase in passes:
            pairs += [(row, row + gap) for row in range(count - gap) if row & power == phase]
    return pairs


def sorted_columns(block: np.ndarray) -> np.ndarray:
    if len(block) > NETWORK_UP_TO:
        return np.sort(block, axis=0)
    rows = list(block)
    for low, high in _comparisons(len(rows)):
        rows[low], rows[high] = np.minimum(rows[low], rows[high]), np.maximum(rows[low], rows[high])
    return np.stack(rows)


def _places(block: np.ndarray, run: np.ndarray) -> np.ndarray:
    """How many of the run's values each update supplied. Equal values share their places evenly."""
    inside = (block >= run[0]) & (block <= run[-1])
    places = np.array([np.count_nonzero(row) for row in inside], float)
    crowded = inside.sum(axis=0, dtype=np.int16) > len(run)
    if crowded.any():
        block, run = block[:, crowded], run[:, crowded]
        for edge, counts in ((run[0], True), (run[-1], run[-1] > run[0])):
            tied = (block == edge) & counts
            places -= tied @ (1 - (run == edge).sum(axis=0) / np.maximum(tied.sum(axis=0), 1))
    return places


def mean_of_run(
    updates: Updates, choose: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The step, and each update's share of it averaged over the coordinates.

    `choose` takes sorted columns and gives the consecutive values of each that are to be averaged.
    """
    step, places = np.empty(updates.layout.size, updates.layout.dtype), np.zeros(len(updates))
    width = max(CHUNK_VALUES // len(updates), 1024)
    for columns, block in updates.blocks():
        for start in range(0, block.shape[1], width):
            chunk = block[:, start : start + width]
            run = choose(sorted_columns(chunk))
            run.mean(axis=0, out=step[columns][start : start + width])
            places += _places(chunk, run)
    return step, places / places.sum()


def trimmed(ordered: np.ndarray, cut: int) -> np.ndarray:
    return ordered[cut : len(ordered) - cut]


def central(ordered: np.ndarray) -> np.ndarray:
    """The one or two values whose mean is the median."""
    return trimmed(ordered, (len(ordered) - 1) // 2)
