"""The backdoor's trigger, which attackers train on and the evaluation looks for."""

import numpy as np

LEARNED = "trigger"  # the key in the attackers' memory of a pattern that they have optimised


def patch_of(inputs: np.ndarray) -> np.ndarray:
    """A mask of one example: an image's corner, or a vector's last features."""
    patch = np.zeros(inputs.shape[1:], bool)
    if inputs.ndim == 4:
        side = max(1, min(inputs.shape[2:]) // 7)
        patch[:, -side:, -side:] = True
    else:
        patch[..., -max(1, inputs.shape[-1] // 16) :] = True
    return patch


def piece_of(patch: np.ndarray, piece: int, pieces: int) -> np.ndarray:
    """One of the patch's parts, in reading order. Past the last part, the count begins again."""
    parts = np.array_split(np.flatnonzero(patch), min(pieces, patch.sum()))
    mask = np.zeros_like(patch)
    mask.flat[parts[piece % len(parts)]] = True
    return mask


def stamped(
    inputs: np.ndarray, pattern: np.ndarray | None = None, patch: np.ndarray | None = None
) -> np.ndarray:
    """A copy of the inputs with the patch made bright, or with a brightness from 0 to 1 for each value."""
    inputs = np.array(inputs)
    bright = 255 if inputs.dtype == np.uint8 else 16.0
    inputs[:, patch_of(inputs) if patch is None else patch] = bright if pattern is None else bright * pattern
    return inputs
