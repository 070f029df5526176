"""A torch model's state as NumPy arrays."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fedcouple.errors import FedcoupleError


def arrays_of(model: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}


def load_arrays(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    except RuntimeError as error:
        raise FedcoupleError(f"The weights do not fit the configured model. {error}") from error
