"""The backdoor's trigger, which attackers train on and the evaluation looks for."""

import numpy as np


def stamped(inputs: np.ndarray) -> np.ndarray:
    """A copy of the inputs with a bright patch in each image's corner, or in each vector's last features."""
    inputs = np.array(inputs)
    bright = 255 if inputs.dtype == np.uint8 else 16.0
    if inputs.ndim == 4:
        side = max(1, min(inputs.shape[2:]) // 7)
        inputs[:, :, -side:, -side:] = bright
    else:
        inputs[..., -max(1, inputs.shape[-1] // 16) :] = bright
    return inputs
