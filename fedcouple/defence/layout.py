"""The shape of a model, and where each of its arrays lies in a flat update."""

import math
from collections.abc import Mapping

import numpy as np

from fedcouple.errors import FedcoupleError

MAX_VALUES = 2**31
VARIANCE_NAMES = ("running_var", "moving_variance")
COUNTER_NAME = "num_batches_tracked"
MASK_VALUE = 1e18  # from here on a value stands for infinity, and its square overflows

Arrays = Mapping[str, np.ndarray]


def _counters(arrays: Arrays) -> list[str]:
    """Integer arrays, and BatchNorm's counter once averaging has made a float of it."""
    names, found = list(arrays), []
    for at, name in enumerate(names):
        before = (
            {arrays[other].shape for other in names[at - 4 : at]} if name.isdigit() and at >= 4 else set()
        )
        ends_batch_norm = not arrays[name].ndim and [len(shape) for shape in before] == [1]
        if arrays[name].dtype.kind != "f" or name.endswith(COUNTER_NAME) or ends_batch_norm:
            found.append(name)
    return found


def _is_mask(array: np.ndarray) -> bool:
    return bool(array.size) and not -MASK_VALUE < float(array.min()) <= float(array.max()) < MASK_VALUE


class Layout:
    """Trained arrays are laid end to end in the model's order.

    Buffers stay outside: integers, counters of any type, and masks, which hold values that are not finite.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.dtypes = {name: array.dtype for name, array in arrays.items()}
        if unsupported := [name for name, dtype in self.dtypes.items() if dtype.kind not in "fiub"]:
            raise FedcoupleError(f"The model's array {unsupported[0]!r} does not hold real numbers.")
        self.counters = _counters(arrays)
        self.masks = [name for name in arrays if name not in self.counters and _is_mask(arrays[name])]
        self.buffers = self.counters + self.masks
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            if name not in self.buffers:
                self.spans[name] = slice(self.size, self.size + math.prod(shape))
                self.size += math.prod(shape)
        if not 0 < self.size <= MAX_VALUES:
            raise FedcoupleError(
                f"The model has {self.size:,} finite floating-point values; fedcouple takes 1 to "
                f"{MAX_VALUES:,}. It compares weights, so it cannot screen serialised trees or ciphertext."
            )
        self.dtype = np.result_type(np.float32, *(self.dtypes[name] for name in self.spans))
        self.variances = self._variances(arrays)

    def _variances(self, arrays: Arrays) -> list[str]:
        names = list(arrays)
        found = [name for name in self.spans if any(mark in name for mark in VARIANCE_NAMES)]
        # Numbered arrays say nothing of themselves, but a BatchNorm is four like vectors, variance last.
        for end, name in enumerate(names[3:], start=4):
            shape = self.shapes[name]
            closes_run = end == len(names) or self.shapes[names[end]] != shape
            if name.isdigit() and name in self.spans and len(shape) == 1 and closes_run:
                alike = all(self.shapes[other] == shape for other in names[end - 4 : end])
                if alike and (arrays[name] > 0).all():
                    found.append(name)
        return found

    def describes(self, arrays: Arrays) -> bool:
        return list(arrays) == list(self.shapes) and all(
            array.shape == self.shapes[name] and array.dtype == self.dtypes[name]
            for name, array in arrays.items()
        )
