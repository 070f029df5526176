"""Recognises a stack of linear layers and ReLUs, and gives its gradients for many clients at once.

Autograd's bookkeeping costs more than such a model's arithmetic, so the backward pass is written out.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, fx, nn

_RELUS = (nn.ReLU, torch.relu, nn.functional.relu, "relu")
_FLATTENS = (torch.flatten, "flatten")


def layers_of(model: nn.Module, example_shape: tuple[int, ...]) -> list[str] | None:
    """The names of the linear layers, or None unless they and a ReLU between each two are all there is."""
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules()):
        return None
    try:
        nodes = list(fx.Tracer().trace(model.train()).nodes)
    except Exception:  # from a user's model, so it can be anything
        return None
    if any(node.args[:1] != (before,) for before, node in pairwise(nodes)):
        return None
    steps = [(node, _kind(model, node)) for node in nodes[1:-1]]
    if steps and steps[0][1] == "flatten":
        del steps[0]
    elif len(example_shape) > 1:
        return None
    if [kind for _, kind in steps] != ["linear", "relu"] * (len(steps) // 2) + ["linear"]:
        return None
    layers = [str(node.target) for node, _ in steps[::2]]
    names = [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return layers if sorted(names) == sorted(trained) == sorted(model.state_dict()) else None


def _kind(model: nn.Module, node: fx.Node) -> str | None:
    module = model.get_submodule(str(node.target)) if node.op == "call_module" else None
    operation = node.target if module is None else type(module)
    if operation is nn.Linear:
        return "linear"
    if operation in _RELUS:
        return "relu"
    if isinstance(module, nn.Flatten):
        return "flatten" if (module.start_dim, module.end_dim) == (1, -1) else None
    after_the_batch = node.args[1:] == (1,) and not node.kwargs
    return "flatten" if operation in _FLATTENS and after_the_batch else None


def gradients(
    weights: Sequence[Tensor], inputs: Tensor, at_outputs: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[list[Tensor], Tensor]:
    """The weights' gradients and the losses, where `at_outputs` gives the outputs' gradient and the losses.

    `weights` are a matrix (clients × in × out) and a bias (clients × 1 × out) for each layer.
    """
    matrices, biases = weights[::2], weights[1::2]
    activations = [inputs.flatten(2)]
    for matrix, bias in zip(matrices[:-1], biases, strict=False):
        activations.append(torch.baddbmm(bias, activations[-1], matrix).relu_())
    errors, losses = at_outputs(torch.baddbmm(biases[-1], activations[-1], matrices[-1]))
    found: list[Tensor] = []
    for layer in reversed(range(len(matrices))):
        found[:0] = torch.bmm(activations[layer].mT, errors), errors.sum(1, keepdim=True)
        if layer:
            errors = torch.bmm(errors, matrices[layer].mT).mul_(activations[layer].sign())
    return found, losses
