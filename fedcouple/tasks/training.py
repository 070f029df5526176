"""Local training: SGD with momentum on tensors that are already in memory."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedcouple.config import Training
from fedcouple.tasks.weights import widened

Penalty = Callable[[nn.Module, torch.Tensor], torch.Tensor]
BeforeStep = Callable[[nn.Module], None]


def learning_rate(training: Training, number: int) -> float:
    return float(training.learning_rate * training.decay ** ((number - 1) // training.decay_every))


def train(
    model: nn.Module,
    features: np.ndarray,
    labels: np.ndarray,
    training: Training,
    number: int,
    rng: np.random.Generator,
    frozen: Collection[str] = (),
    penalty: Penalty | None = None,
    before_step: BeforeStep | None = None,
) -> float:
    """Train in place for one round, and give the mean loss.

    `frozen` names parameters to leave alone. `penalty(model, loss)` gives the loss to minimise in place of a
    batch's own. `before_step(model)` finds the gradients in each parameter's `grad`, and may change them.
    """
    torch.manual_seed(int(rng.integers(2**63)))
    parameters: list[torch.Tensor] = [
        p for name, p in model.named_parameters() if p.requires_grad and name not in frozen
    ]
    if not parameters:
        return 0.0
    device = parameters[0].device
    # bfloat16 would round most steps away, so they are added up in float32.
    weights = [widened(parameter.detach()) for parameter in parameters]
    narrow = [(p, weight) for p, weight in zip(parameters, weights, strict=True) if p.dtype != weight.dtype]
    velocities = [torch.zeros_like(weight) for weight in weights]
    noise = rng.spawn(1)[0]
    rate, losses = learning_rate(training, number), []
    model.train()
    for _ in range(training.epochs):
        order = rng.permutation(len(labels))
        batches = (
            torch.from_numpy(a[order]).to(device).split(training.batch_size) for a in (features, labels)
        )
        for inputs, targets in zip(*batches, strict=True):
            leftover = len(targets) == 1 < training.batch_size
            logits = _forward_leftover(model, inputs) if leftover else model(inputs)
            if logits is None:
                continue
            loss = cross_entropy(widened(logits), targets)
            minimised = penalty(model, loss) if penalty else loss
            gradients = torch.autograd.grad(minimised, parameters, materialize_grads=True)
            if before_step:
                gradients = _revised(model, parameters, gradients, before_step)
            losses.append(loss.detach())
            if training.gradient_clip:
                excess = nn.utils.get_total_norm(gradients) / training.gradient_clip
                gradients = torch._foreach_div(gradients, excess.clamp(min=1))
            # torch.optim.SGD's step. The class costs a second to import and a tenth of a small step.
            torch._foreach_mul_(velocities, training.momentum)
            torch._foreach_add_(velocities, gradients)
            _add_noise(velocities, training.gradient_noise, noise)
            torch._foreach_add_(weights, velocities, alpha=-rate)
            _copy_back(narrow)
    _add_noise(weights, training.update_noise, noise)
    _copy_back(narrow)
    return float(torch.stack(losses).mean()) if losses else 0.0


def _revised(
    model: nn.Module, parameters: list[torch.Tensor], gradients: tuple[torch.Tensor, ...], hook: BeforeStep
) -> tuple[torch.Tensor, ...]:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()  # autograd may give views, or one tensor twice
    hook(model)
    revised = tuple(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
    model.zero_grad()
    return revised


def _forward_leftover(model: nn.Module, example: torch.Tensor) -> torch.Tensor | None:
    """The logits of an epoch's odd last example, or None if the model needs more than one."""
    if any(isinstance(module, nn.BatchNorm1d) for module in model.modules()):
        return None
    try:
        logits = model(example)
    except (ValueError, IndexError):  # BatchNorm on images that have shrunk to one pixel, or `squeeze()`
        return None
    return logits if logits.ndim == 2 else None


def _copy_back(pairs: Collection[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for parameter, weight in pairs:
        parameter.detach().copy_(weight)


def _add_noise(tensors: Collection[torch.Tensor], deviation: float, rng: np.random.Generator) -> None:
    """Drawn by NumPy: torch's generator keeps 32 bits of its seed, few enough to try them all."""
    for tensor in tensors if deviation else ():
        noise = torch.from_numpy(rng.standard_normal(tuple(tensor.shape), np.float32))
        tensor.add_(noise.to(tensor.device), alpha=deviation)
