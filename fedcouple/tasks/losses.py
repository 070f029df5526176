"""The loss of a task: the one that suits its kind, or the user's own."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from fedcouple import plugins
from fedcouple.config import Model
from fedcouple.errors import FedcoupleError
from fedcouple.tasks.task import Schema
from fedcouple.tasks.weights import widened

_BY_TASK: dict[str, Callable[..., torch.Tensor]] = {
    "multi-class": cross_entropy,
    "binary": binary_cross_entropy_with_logits,
    "multi-label": binary_cross_entropy_with_logits,
    "regression": mse_loss,
}


class Loss:
    """Takes a model's outputs and `Schema.targets`. `own` is the import path of a function or a module."""

    def __init__(self, task: str = "multi-class", own: str | None = None) -> None:
        self._own, self._function = own, plugins.load(own) if own else _BY_TASK[task]
        if isinstance(self._function, type):
            self._function = self._function()

    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean over a batch."""
        loss = self._apply(outputs, targets)
        return loss.mean() if loss.ndim else loss

    def each(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The loss of each example, or else the one that the user's function gives for them all."""
        losses = self._apply(outputs, targets, **({} if self._own else {"reduction": "none"}))
        return losses.reshape(len(losses) if losses.ndim else 1, -1).mean(dim=1)

    def _apply(self, outputs: torch.Tensor, targets: torch.Tensor, **options: str) -> torch.Tensor:
        outputs = widened(outputs)
        if targets.is_floating_point():  # or N outputs beside N×1 targets would broadcast to N×N
            outputs = outputs.reshape(targets.shape)
            targets = targets.to(outputs.dtype)
        if isinstance(self._function, nn.Module):
            self._function.to(outputs.device)
        loss = self._function(outputs, targets, **options)
        if not isinstance(loss, torch.Tensor):
            raise FedcoupleError(f"{self._own} must return a tensor, not {type(loss).__name__}")
        return loss


def loss_of(model: Model, schema: Schema) -> Loss:
    return Loss(schema.task, model.loss)
