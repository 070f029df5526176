"""Local training, on arrays that are already in memory."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

from fedcouple.config import Training
from fedcouple.tasks.losses import Loss
from fedcouple.tasks.optimizers import optimizer
from fedcouple.tasks.weights import widened

Penalty = Callable[[nn.Module, torch.Tensor], torch.Tensor]
BeforeStep = Callable[[nn.Module], None]


def train(
    model: nn.Module,
    features: np.ndarray,
    targets: np.ndarray,
    training: Training,
    number: int,
    rng: np.random.Generator,
    frozen: Collection[str] = (),
    penalty: Penalty | None = None,
    before_step: BeforeStep | None = None,
    *,
    loss: Loss | None = None,
    masters: Mapping[str, torch.Tensor] | None = None,
) -> float:
    """Train in place for one round, and give the mean loss, by default the cross-entropy.

    `frozen` names parameters to leave alone. `penalty(model, loss)` gives the loss to minimise in place of a
    batch's own. `before_step(model)` finds the gradients in each parameter's `grad`, and may change them.
    `masters` holds float32 values of bfloat16 parameters, which are stepped along with them.
    """
    seed = int(rng.integers(2**63))
    named = {name: p for name, p in model.named_parameters() if p.requires_grad and name not in frozen}
    if not named:
        return 0.0
    parameters: list[torch.Tensor] = list(named.values())
    device, loss = parameters[0].device, loss or Loss()
    # Seeding every kind of device takes as long as a few small steps.
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
    # bfloat16 would round most steps away, so they are added up in float32.
    weights = [(masters or {}).get(name, widened(p.detach())) for name, p in named.items()]
    narrow = [(p, weight) for p, weight in zip(parameters, weights, strict=True) if p.dtype != weight.dtype]
    received = [weight.clone() for weight in weights] if training.proximal_mu else []
    step, noise, losses = optimizer(weights, training, number), rng.spawn(1)[0], []
    mixed = training.precision == "bfloat16"
    model.train()
    for _ in range(training.epochs):
        order = rng.permutation(len(targets))
        batches = (
            torch.from_numpy(a[order]).to(device).split(training.batch_size) for a in (features, targets)
        )
        for inputs, wanted in zip(*batches, strict=True):
            leftover = len(wanted) == 1 < training.batch_size
            with torch.autocast(device.type, torch.bfloat16) if mixed else nullcontext():
                outputs = _forward_leftover(model, inputs, wanted) if leftover else model(inputs)
            if outputs is None:
                continue
            value = loss(outputs, wanted)
            losses.append(value.detach())
            minimised = penalty(model, value) if penalty else value
            gradients: Sequence[torch.Tensor] = torch.autograd.grad(
                minimised, parameters, materialize_grads=True
            )
            if before_step:
                gradients = _revised(model, parameters, gradients, before_step)
            if narrow:
                gradients = [widened(gradient) for gradient in gradients]
            step(_conditioned(gradients, weights, received, training, noise))
            _copy_back(narrow)
    if training.update_noise:
        torch._foreach_add_(weights, _noise_like(weights, noise), alpha=training.update_noise)
        _copy_back(narrow)
    return float(torch.stack(losses).mean()) if losses else 0.0


def _conditioned(
    gradients: Sequence[torch.Tensor],
    weights: list[torch.Tensor],
    received: list[torch.Tensor],
    training: Training,
    noise: np.random.Generator,
) -> Sequence[torch.Tensor]:
    """With FedProx's term, then clipped, then noised."""
    if training.proximal_mu:  # the gradient of μ/2 ‖w − w₀‖²
        drift = torch._foreach_sub(weights, received)
        gradients = torch._foreach_add(list(gradients), drift, alpha=training.proximal_mu)
    if training.gradient_clip:
        excess = nn.utils.get_total_norm(gradients) / training.gradient_clip
        gradients = torch._foreach_div(list(gradients), excess.clamp(min=1))
    if training.gradient_noise:
        draws = _noise_like(weights, noise)
        torch._foreach_mul_(draws, training.gradient_noise)
        gradients = torch._foreach_add(draws, list(gradients))
    return gradients


def _revised(
    model: nn.Module, parameters: list[torch.Tensor], gradients: Sequence[torch.Tensor], hook: BeforeStep
) -> list[torch.Tensor]:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()  # autograd may give views, or one tensor twice
    hook(model)
    revised = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    model.zero_grad()
    return revised


def _forward_leftover(model: nn.Module, example: torch.Tensor, target: torch.Tensor) -> torch.Tensor | None:
    """The outputs for an epoch's odd last example, or None if the model needs more than one."""
    if any(isinstance(module, nn.BatchNorm1d) for module in model.modules()):
        return None
    try:
        outputs = model(example)
    except ValueError, IndexError:  # BatchNorm on images that have shrunk to one pixel, or `squeeze()`
        return None
    return (
        outputs if outputs.shape[:1] == (1,) and (outputs.ndim == 2 or target.is_floating_point()) else None
    )


def _copy_back(pairs: Collection[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for parameter, weight in pairs:
        parameter.detach().copy_(weight)


def _noise_like(tensors: list[torch.Tensor], rng: np.random.Generator) -> list[torch.Tensor]:
    """Drawn by NumPy: torch's generator keeps 32 bits of its seed, few enough to try them all."""
    return [torch.from_numpy(rng.standard_normal(tuple(t.shape), np.float32)).to(t) for t in tensors]
