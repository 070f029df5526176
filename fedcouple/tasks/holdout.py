"""Sets a test set aside from data that comes without one."""

import math

import numpy as np

from fedcouple.seeds import stream
from fedcouple.tasks.task import Examples

TEST_SHARE = 0.25


def hold_out(examples: Examples) -> tuple[Examples, Examples]:
    """Training and test examples, stratified by class and the same in every run."""
    labels = examples.strata()
    shuffled = stream(0, "holdout").permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    # Ordered by quantile within their class, the first quarter holds a quarter of each class.
    ordered = by_class[np.argsort((rank + 0.5) / np.repeat(counts, counts), kind="stable")]
    test, train = np.split(ordered, [math.ceil(TEST_SHARE * len(labels))])
    return examples.take(np.sort(train)), examples.take(np.sort(test))
