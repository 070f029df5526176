"""Makes a model faster without changing its function or the names of its weights."""

import copy
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fedcouple.errors import FedcoupleError


def pick_device(choice: str) -> torch.device:
    torch.set_num_threads(1)  # sums then come out the same on any number of cores
    if choice == "cuda" and not torch.cuda.is_available():
        raise FedcoupleError('engine.device is "cuda", but torch finds no GPU.')
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda")


def _neighbours(model: nn.Module, first: type, second: type) -> Iterator[tuple[nn.Sequential, int]]:
    for block in list(model.modules()):
        if type(block) is nn.Sequential:
            for at, (one, other) in enumerate(pairwise(list(block))):
                if type(one) is first and type(other) is second:
                    yield block, at


def tuned(model: nn.Module, example_shape: tuple[int, ...], device: torch.device) -> nn.Module:
    """Pools before ReLU, with which it commutes, and lays images out channels last."""
    for block, at in _neighbours(model, nn.ReLU, nn.MaxPool2d):
        block[at], block[at + 1] = block[at + 1], block[at]
    model.to(device)
    if any(type(module) is nn.Conv2d for module in model.modules()):
        try:
            trial = copy.deepcopy(model).to(memory_format=torch.channels_last)
            trial(torch.zeros(2, *example_shape, device=device)).sum().backward()
        except RuntimeError:
            return model  # it calls `view` on activations, which this layout does not allow
        model.to(memory_format=torch.channels_last)
    return model


def for_evaluation(model: nn.Module) -> nn.Module:
    """The model in evaluation mode: a copy where a BatchNorm can be folded into a convolution."""
    model.eval()
    if next(_neighbours(model, nn.Conv2d, nn.BatchNorm2d), None) is None:
        return model
    model = copy.deepcopy(model)
    for block, at in _neighbours(model, nn.Conv2d, nn.BatchNorm2d):
        convolution, norm = block[at], block[at + 1]
        if norm.track_running_stats:
            block[at], block[at + 1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()  # type: ignore[type-var, arg-type]
    return model
