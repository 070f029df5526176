"""A torch model's state as NumPy arrays."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from fedcouple.errors import FedcoupleError

_LOCAL = "_fedcouple_local"


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A float32 copy of a bfloat16 tensor, which NumPy cannot hold. Any other tensor as it is."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def keep_frozen_local(model: nn.Module) -> None:
    """From now on, the parameters that need no gradient are no part of the model's arrays."""
    named = model.named_parameters(remove_duplicate=False)
    vars(model)[_LOCAL] = frozenset(name for name, parameter in named if not parameter.requires_grad)


def local_names(model: nn.Module) -> frozenset[str]:
    return vars(model).get(_LOCAL, frozenset())


def local_checksum(model: nn.Module) -> tuple[float, float]:
    """The norm and a weighted sum of what stays local. Unlike a hash, they survive another CPU's rounding."""
    state, square, total = model.state_dict(), 0.0, 0.0
    for name in sorted(local_names(model) & state.keys()):
        values = state[name].cpu().double().flatten()
        square += float(values @ values)
        total += float(values @ torch.arange(len(values), dtype=torch.float64).cos())
    return square**0.5, total


def checksums_differ(one: Sequence[float], other: Sequence[float]) -> bool:
    return math.dist(one, other) > 1e-5 * one[0]


def masters_of(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """The float32 values that loading has rounded to bfloat16."""
    return {
        name: torch.tensor(arrays[name], device=parameter.device)
        for name, parameter in model.named_parameters()
        if parameter.dtype == torch.bfloat16 and name in arrays
    }


def arrays_of(model: nn.Module, masters: Mapping[str, torch.Tensor] | None = None) -> dict[str, np.ndarray]:
    local = local_names(model)
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in local}
    if masters:
        by_identity = {id(model.get_parameter(name)): master for name, master in masters.items()}
        named = model.named_parameters(remove_duplicate=False)  # tied parameters have several names
        state |= {name: by_identity[id(p)] for name, p in named if id(p) in by_identity}
    # Workers take turns on a GPU, so each wait for it is long. All the copies share one.
    copies = {name: tensor.to("cpu", non_blocking=tensor.is_cuda) for name, tensor in state.items()}
    if any(tensor.is_cuda for tensor in state.values()):
        torch.cuda.synchronize()
    return {name: widened(tensor).numpy().copy() for name, tensor in copies.items()}


def load_arrays(model: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    device = next((parameter.device for parameter in model.parameters()), None)
    state = {name: torch.tensor(array).to(device, non_blocking=True) for name, array in arrays.items()}
    local = local_names(model)
    for name in sorted(local & state.keys()):
        own = model.get_parameter(name)
        if own.shape != state[name].shape or not torch.equal(own, state.pop(name).to(own.dtype)):
            raise FedcoupleError(
                f"The weights hold other values for {name} than the model's function gives it. "
                "Frozen parameters do not travel; to send them, set model.send-frozen = true."
            )
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
        if wrong := sorted({*missing, *unexpected} - local):
            raise RuntimeError(f"Only one of them has {', '.join(wrong[:10])}.")
    except RuntimeError as error:
        raise FedcoupleError(f"The weights do not fit the configured model. {error}") from error
