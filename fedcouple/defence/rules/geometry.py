"""Angles and lengths of updates, for the rules that are published in terms of gradients.

BatchNorm's running statistics are not gradients. They can outweigh every parameter in a norm, and a
variance does not survive being stretched or noised. So they are left out of all measurements, and
each becomes a weighted mean of the clients' own.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.rules.base import shares
from fedcouple.defence.updates import Updates


def statistics_of(layout: Layout) -> list[str]:
    """The running variances, and the running means that come just before them."""
    means = [
        name
        for name, following in pairwise(layout.spans)
        if following in layout.variances and ("mean" in name or name.isdigit())
    ]
    return means + layout.variances


def parameters_of(layout: Layout) -> list[str]:
    statistics = set(statistics_of(layout))
    return [name for name in layout.spans if name not in statistics]


def _parameter_blocks(updates: Updates) -> Iterator[tuple[str, slice, np.ndarray]]:
    """Each block's parameters, as an array's name, a range of its values and the updates to those."""
    spans = {name: updates.layout.spans[name] for name in parameters_of(updates.layout)}
    for columns, block in updates.blocks():
        for name, span in spans.items():
            start, stop = max(span.start, columns.start), min(span.stop, columns.stop)
            if start < stop:
                part = block[:, start - columns.start : stop - columns.start]
                yield name, slice(start - span.start, stop - span.start), part


def parameter_products(updates: Updates, other: Arrays) -> np.ndarray:
    """All inner products among the updates and, in the last row and column, the flat arrays `other`."""
    products = np.zeros((len(updates) + 1, len(updates) + 1))
    for name, values, block in _parameter_blocks(updates):
        extra = other[name][values].astype(block.dtype, copy=False)
        products[:-1, :-1] += block @ block.T
        products[-1, :-1] += block @ extra
        products[-1, -1] += extra @ extra
    products[:-1, -1] = products[-1, :-1]
    return products


def parameter_columns(updates: Updates, chosen: np.ndarray | None = None) -> np.ndarray:
    """The updates to all parameters, or to those at the ascending positions `chosen` among them."""
    parts, start = [], 0
    for _, _, block in _parameter_blocks(updates):
        stop = start + block.shape[1]
        if chosen is None:
            parts.append(block.copy())
        else:
            parts.append(block[:, chosen[slice(*chosen.searchsorted([start, stop]))] - start])
        start = stop
    return np.concatenate(parts, axis=1)


def parameter_count(layout: Layout) -> int:
    return sum(layout.spans[name].stop - layout.spans[name].start for name in parameters_of(layout))


def sampled_parameters(updates: Updates, count: int, rng: np.random.Generator) -> np.ndarray:
    """The updates to `count` parameters drawn at random, or to all where there are no more."""
    total = parameter_count(updates.layout)
    return parameter_columns(updates, np.sort(rng.choice(total, min(count, total), replace=False)))


def clips(lengths: np.ndarray, bound: float) -> np.ndarray:
    """The factors that bring these lengths within the bound."""
    return np.divide(bound, lengths, out=np.ones(len(lengths)), where=lengths > bound)


def cosines(products: np.ndarray) -> np.ndarray:
    """From inner products. A vector of zeros is at a right angle to every other."""
    lengths = np.sqrt(np.maximum(np.diag(products), 0))
    lengths = np.where(lengths > 0, lengths, np.inf)
    similarity = np.clip(products / lengths / lengths[:, None], -1, 1)
    np.fill_diagonal(similarity, 1)
    return similarity


def rescaled_step(updates: Updates, coefficients: np.ndarray) -> np.ndarray:
    """Σ coefficient × update, but for the statistics with the coefficients scaled to sum to 1."""
    step = updates.combine(coefficients)
    for name in statistics_of(updates.layout):
        step[updates.layout.spans[name]] = shares(coefficients) @ updates.array(name)
    return step
