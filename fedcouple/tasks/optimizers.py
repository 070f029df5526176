"""A round's optimiser, as a function that takes one step. Its state lasts for that round."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedcouple import plugins
from fedcouple.config import Training

Step = Callable[[Sequence[torch.Tensor]], None]  # takes each weight's gradient

_CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def learning_rate(training: Training, number: int) -> float:
    rate = training.learning_rate * training.decay ** ((number - 1) // training.decay_every)
    if training.schedule == "cosine" and (rounds := training.schedule_rounds):
        rate *= (1 + math.cos(math.pi * (min(number, rounds) - 1) / rounds)) / 2
    return float(rate)


def optimizer(weights: list[torch.Tensor], training: Training, number: int) -> Step:
    """Steps in place. The weights need no gradient, and under a built-in optimiser may be stacked."""
    rate = learning_rate(training, number)
    if training.optimizer_options or plugins.is_import_path(training.optimizer):
        return _by_class(weights, training, rate)
    # The functional forms: a class costs a second to import, and as much a step as a small model does.
    return (_sgd if training.optimizer == "sgd" else _adam)(weights, training, rate)


def _sgd(weights: list[torch.Tensor], training: Training, rate: float) -> Step:
    velocities: list[torch.Tensor | None] = [None] * len(weights)
    return lambda gradients: sgd(
        weights,
        list(gradients),
        velocities,
        foreach=weights[0].is_cuda,
        lr=rate,
        momentum=training.momentum,
        weight_decay=training.weight_decay,
        dampening=0,
        nesterov=False,
        maximize=False,
    )


def _adam(weights: list[torch.Tensor], training: Training, rate: float) -> Step:
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    steps = [torch.tensor(0.0) for _ in weights]
    return lambda gradients: adam(
        weights,
        list(gradients),
        means,
        squares,
        [],
        steps,
        foreach=weights[0].is_cuda,
        lr=rate,
        weight_decay=training.weight_decay,
        decoupled_weight_decay=training.optimizer == "adamw",
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def _by_class(weights: list[torch.Tensor], training: Training, rate: float) -> Step:
    name = training.optimizer
    options: dict[str, Any] = {"momentum": training.momentum} if name == "sgd" else {}
    if name in _CLASSES or training.weight_decay:
        options["weight_decay"] = training.weight_decay
    for key, value in training.optimizer_options.items():
        options[key.replace("-", "_")] = tuple(value) if isinstance(value, list) else value
    # Some optimisers pass over a tensor that needs no gradient. These share the weights' memory.
    parameters = [torch.nn.Parameter(weight) for weight in weights]
    instance = (_CLASSES.get(name) or plugins.load(name))(parameters, lr=rate, **options)

    def step(gradients: Sequence[torch.Tensor]) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()  # an optimiser may write to it, and autograd may give views
        instance.step()

    return step
