"""A round's updates: the clients' models minus the global model.

Large models are never stacked. They stay in the replies' own buffers and are read in blocks.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from fedcouple.defence.layout import Arrays, Layout

DENSE_VALUES = 1 << 22  # up to here the whole matrix is built once
BLOCK_VALUES = 1 << 20
EVERY = slice(None)


def low_median(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Each value's median. It is one of those given, so types are kept and a few NaNs do no harm."""
    return np.asarray(np.sort(arrays, axis=0)[(len(arrays) - 1) // 2])


class Updates:
    """A clients × values matrix. Arrays that its methods give out must not be written to."""

    def __init__(
        self, layout: Layout, base: Arrays, clients: Sequence[str], models: Sequence[Arrays]
    ) -> None:
        """`base` and `models` hold flat arrays."""
        self.layout = layout
        self.base = base
        self.clients = list(clients)
        self.models = list(models)
        self._dense: np.ndarray | None = None
        if models and len(models) * layout.size <= DENSE_VALUES:
            pieces = [model[name] for model in models for name in layout.spans]
            self._dense = np.concatenate(pieces, dtype=layout.dtype).reshape(len(models), -1)
            with np.errstate(all="ignore"):
                self._dense -= np.concatenate([base[name] for name in layout.spans])

    def __len__(self) -> int:
        return len(self.clients)

    def with_matrix(self, matrix: np.ndarray) -> Self:
        """The same clients with other updates."""
        changed = type(self)(self.layout, self.base, self.clients, [])
        changed.models, changed._dense = self.models, matrix
        return changed

    def scaled(self, factors: np.ndarray) -> Self:
        """Each update times its factor."""
        if (factors == 1).all():
            return self
        matrix = self.matrix()
        matrix *= factors[:, None]
        return self.with_matrix(matrix)

    def subset(self, keep: np.ndarray) -> Self:
        """The updates where the mask `keep` is true."""
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        kept = type(self)(self.layout, self.base, [self.clients[row] for row in rows], [])
        kept.models = [self.models[row] for row in rows]
        kept._dense = None if self._dense is None else self._dense[rows]
        kept.norms = self.norms[rows]
        return kept

    def array(self, name: str, rows: slice = EVERY, values: slice = EVERY) -> np.ndarray:
        """Some clients' updates to some values of one array, flat."""
        if self._dense is not None:
            return self._dense[rows, self.layout.spans[name]][:, values]
        models = self.models[rows]
        out = np.empty((len(models), len(self.base[name][values])), self.layout.dtype)
        return self._subtract(name, models, values, out)

    def mapped(self, name: str, linear: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A linear map of each update to one array. Mapping the models instead spares a pass over them."""
        if self._dense is not None:
            return linear(self.array(name))
        return np.array([linear(model[name]) for model in self.models]) - linear(self.base[name])

    def _subtract(self, name: str, models: Sequence[Arrays], values: slice, out: np.ndarray) -> np.ndarray:
        base = self.base[name][values]
        with np.errstate(all="ignore"):
            for model, row in zip(models, out, strict=True):
                np.subtract(model[name][values], base, out=row, dtype=out.dtype)
        return out

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each range of columns with its clients × columns block, which the next one overwrites."""
        if self._dense is not None:
            yield slice(0, self.layout.size), self._dense
            return
        width = max(BLOCK_VALUES // len(self), 4096)
        buffer = np.empty(len(self) * width, self.layout.dtype)
        for name, span in self.layout.spans.items():
            for start in range(span.start, span.stop, width):
                stop = min(start + width, span.stop)
                block = buffer[: len(self) * (stop - start)].reshape(len(self), -1)
                values = slice(start - span.start, stop - span.start)
                yield slice(start, stop), self._subtract(name, self.models, values, block)

    def matrix(self) -> np.ndarray:
        """A fresh copy of the whole matrix."""
        whole = np.empty((len(self), self.layout.size), self.layout.dtype)
        for columns, block in self.blocks():
            whole[:, columns] = block
        return whole

    @cached_property
    def norms(self) -> np.ndarray:
        """Each update's L2 norm. It is not finite for an update with a NaN, an infinity or an overflow."""
        squares = np.zeros(len(self))
        with np.errstate(all="ignore"):
            for _, block in self.blocks():
                squares += np.vecdot(block, block)
        return np.sqrt(squares)

    def combine(self, coefficients: np.ndarray) -> np.ndarray:
        """Σ coefficient × update."""
        used = coefficients != 0
        if not used.any():
            return np.zeros(self.layout.size, self.layout.dtype)
        if self._dense is None and not used.all():
            return self.subset(used).combine(coefficients[used])
        total = np.empty(self.layout.size, self.layout.dtype)
        for columns, block in self.blocks():
            np.matmul(coefficients.astype(block.dtype), block, out=total[columns])
        return total

    def gram(self) -> np.ndarray:
        """All inner products."""
        products = np.zeros((len(self), len(self)))
        for _, block in self.blocks():
            products += block @ block.T
        return products

    def squared_distances(self) -> np.ndarray:
        """Between every two updates, without the cancellation that inner products suffer for close ones."""
        products = self.gram()
        sizes = np.diag(products)[:, None] + np.diag(products)
        distances = sizes - 2 * products
        close = np.triu(distances < 0.02 * sizes, k=1)
        # Measured from one member of a close group, its members' differences lose nothing.
        while close.any():
            anchor = int(close.sum(axis=1).argmax())
            group = close[anchor] | close[:, anchor]
            group[anchor] = True
            within = np.ix_(group, group)
            distances[within] = self.subset(group)._distances_around(int(group[:anchor].sum()))
            close[within] = False
        return np.maximum(distances, 0)

    def _distances_around(self, anchor: int) -> np.ndarray:
        products = np.zeros((len(self), len(self)))
        for _, block in self.blocks():
            offsets = np.subtract(block, block[anchor], dtype=np.float64)
            products += offsets @ offsets.T
        return np.diag(products)[:, None] + np.diag(products) - 2 * products
