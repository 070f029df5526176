"""Small random images of large vectors, which keep inner products on average."""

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
