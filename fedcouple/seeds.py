"""Random streams that depend on their purpose, never on the order of events."""

import zlib

import numpy as np


def stream(seed: int | None, purpose: str, *position: int) -> np.random.Generator:
    """The generator for one purpose and position (a round, a client). No seed means OS entropy."""
    if seed is None:
        return np.random.default_rng()
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *position])
