"""A torch model's state as NumPy arrays."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fedcouple.errors import FedcoupleError


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A float32 copy of a bfloat16 tensor, which NumPy cannot hold. Any other tensor as it is."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def arrays_of(model: nn.Module) -> dict[str, np.ndarray]:
    # Workers take turns on a GPU, so each wait for it is long. All the copies share one.
    state = model.state_dict()
    copies = {name: tensor.to("cpu", non_blocking=tensor.is_cuda) for name, tensor in state.items()}
    if any(tensor.is_cuda for tensor in state.values()):
        torch.cuda.synchronize()
    return {name: widened(tensor).numpy().copy() for name, tensor in copies.items()}


def load_arrays(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    device = next((parameter.device for parameter in model.parameters()), None)
    state = {name: torch.tensor(array).to(device, non_blocking=True) for name, array in arrays.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise FedcoupleError(f"The weights do not fit the configured model. {error}") from error
