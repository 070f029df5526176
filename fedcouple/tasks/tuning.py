"""Makes a model faster without changing its function or the names of its weights."""

import copy
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fedcouple.errors import FedcoupleError

TOLERANCE = 1e-3  # the relative change in the logits that rounding can explain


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


def _pool_before_relu(model: nn.Module) -> None:
    for block, at in _neighbours(model, nn.ReLU, nn.MaxPool2d):
        block[at], block[at + 1] = block[at + 1], block[at]


def _put_channels_last(model: nn.Module) -> None:
    model.to(memory_format=torch.channels_last)


def _fold_batch_norms(model: nn.Module) -> None:
    for block, at in _neighbours(model, nn.Conv2d, nn.BatchNorm2d):
        convolution, norm = block[at], block[at + 1]
        if norm.track_running_stats:
            block[at], block[at + 1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()  # type: ignore[type-var, arg-type]


def _changed_copy(
    model: nn.Module, change: Callable[[nn.Module], None], probe: torch.Tensor, trains: bool
) -> nn.Module | None:
    """A copy with the change, or None if that fails or gives other logits.

    Hooks, a `view` of activations or a `forward` that reaches into a block can each rule a change out.
    """
    try:
        trial = copy.deepcopy(model).eval()
        with torch.no_grad():
            expected = trial(probe)
            change(trial)
            same = (trial(probe) - expected).norm() <= TOLERANCE * expected.norm()
        if trains:
            trial.train()(probe).sum().backward()
    except Exception:  # from a user's model, so it can be anything
        return None
    return trial if same else None


def tuned(model: nn.Module, example_shape: tuple[int, ...], device: torch.device) -> nn.Module:
    """Pools before ReLU, with which it commutes, and lays images out channels last."""
    model.to(device)
    if any(type(module) is nn.Conv2d for module in model.modules()):
        probe = torch.randn(2, *example_shape, generator=torch.Generator().manual_seed(0)).to(device)
        for change in (_pool_before_relu, _put_channels_last):
            if _changed_copy(model, change, probe, trains=True) is not None:
                change(model)
    return model


def for_evaluation(model: nn.Module, probe: torch.Tensor) -> nn.Module:
    """The model in evaluation mode: a copy where a BatchNorm can be folded into a convolution."""
    model.eval()
    if next(_neighbours(model, nn.Conv2d, nn.BatchNorm2d), None) is None:
        return model
    folded = _changed_copy(model, _fold_batch_norms, probe, trains=False)
    return model if folded is None else folded
