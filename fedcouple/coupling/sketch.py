"""Small random images of large vectors, which keep inner products on average."""

import math
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=256)
def _signs(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).choice(np.array([-1, 1], dtype=np.float32), shape)


def project_rows(rows: np.ndarray, width: int) -> np.ndarray:
    """Shorten the last axis to `width` by a random projection. Shorter rows are kept whole."""
    length = rows.shape[-1]
    if length <= width:
        return rows.copy()
    flat = rows.reshape(-1, length) @ _signs(length, width)
    return flat.reshape(*rows.shape[:-1], width) / np.float32(width**0.5)


def fold(vectors: np.ndarray, width: int, salt: int = 0) -> np.ndarray:
    """A count sketch of each row, in one pass. Sketches with different salts can be added."""
    count, length = vectors.shape
    whole = length - length % width
    signs = _signs(length + salt)[salt:]
    folded = np.einsum(
        "kjw,jw->kw", vectors[:, :whole].reshape(count, -1, width), signs[:whole].reshape(-1, width)
    )
    folded[:, : length - whole] += vectors[:, whole:] * signs[whole:]
    return folded


class SecretFold:
    """A count sketch that costs one matrix product: it adds up a vector's stretches, each with its own sign.

    The signs and the length of a stretch are drawn from `rng`. Whoever lacks them cannot tell what cancels.
    """

    def __init__(self, length: int, width: int, rng: np.random.Generator) -> None:
        periods = [period for period in range(width - width // 8, width + 1) if math.gcd(period, length) == 1]
        self._width, self._period = width, length if length <= width else int(rng.choice(periods or [width]))
        self._signs = rng.choice(np.array([-1, 1], np.float32), length // self._period + 1)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """Leading axes are kept."""
        stretches, rest = divmod(vectors.shape[-1], self._period)
        leading, whole = vectors.shape[:-1], stretches * self._period
        folded = np.zeros((*leading, self._width), np.result_type(vectors, self._signs))
        folded[..., : self._period] = self._signs[:-1] @ vectors[..., :whole].reshape(*leading, stretches, -1)
        folded[..., :rest] += self._signs[-1] * vectors[..., whole:]
        return folded
