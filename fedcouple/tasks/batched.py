"""Local training of several clients as one model, whose weights have a first axis for the client."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedcouple.config import Training
from fedcouple.defence.layout import Arrays
from fedcouple.tasks import perceptron
from fedcouple.tasks.losses import Loss
from fedcouple.tasks.optimizers import optimizer


class Shard(NamedTuple):
    """What one client brings to a round."""

    features: np.ndarray
    targets: np.ndarray
    rng: np.random.Generator


class Batch(NamedTuple):
    """One step. Each tensor begins with the axes clients × examples."""

    inputs: Tensor
    targets: Tensor
    shares: Tensor  # × 1: an example's part in its client's mean loss, or 0 if it only pads the batch


class Stack(Protocol):
    """A way to run many copies of a model."""

    device: torch.device
    pads: bool  # whether its clients may hold different numbers of examples

    def load(self, arrays: Arrays, clients: int) -> list[Tensor]:
        """Makes the copies, and gives the weights that train."""

    def gradients(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor]:
        """Those of the weights, and each example's loss."""

    def state(self) -> dict[str, Tensor]:
        """The copies as they stand, under the model's names."""


def _repeated(array: np.ndarray, clients: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.repeat(array[None], clients, axis=0)).to(device)


def _gradients(
    loss: Loss, batch: Batch, outputs: Tensor, of: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    losses = loss.each(outputs.flatten(0, 1), batch.targets.flatten(0, 1)).view_as(batch.shares)
    return torch.autograd.grad((losses * batch.shares).sum(), of, materialize_grads=True), losses.detach()


class Perceptrons:
    pads = True

    def __init__(self, layers: Sequence[str], loss: Loss, device: torch.device) -> None:
        self._layers, self._loss, self.device = layers, loss, device

    def load(self, arrays: Arrays, clients: int) -> list[Tensor]:
        parts = [(arrays[f"{layer}.weight"].T, arrays[f"{layer}.bias"][None]) for layer in self._layers]
        self._weights = [_repeated(array, clients, self.device) for pair in parts for array in pair]
        return self._weights

    def gradients(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor]:
        return perceptron.gradients(self._weights, batch.inputs, partial(self._at_outputs, batch))

    def _at_outputs(self, batch: Batch, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if batch.targets.is_floating_point():
            (errors,), losses = _gradients(self._loss, batch, outputs.requires_grad_(), [outputs])
            return errors, losses
        labels, logs = batch.targets.unsqueeze(2), outputs.log_softmax(2)  # cross-entropy's
        losses = logs.gather(2, labels).neg_()
        return logs.exp_().mul_(batch.shares).scatter_add_(2, labels, -batch.shares), losses

    def state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for layer, matrix, bias in zip(self._layers, self._weights[::2], self._weights[1::2], strict=True):
            state |= {f"{layer}.weight": matrix.mT, f"{layer}.bias": bias[:, 0]}
        return state


class Mapped:
    """Any model that `torch.vmap` can run. It may mix a batch's examples, so batches are never padded."""

    pads = False

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        # A copy, because `functional_call` can leave its tensors in a layer that has two names.
        self._model = copy.deepcopy(model).train()
        self._own = self._model.state_dict(keep_vars=True)
        self._loss, self.device = loss, next(model.parameters()).device

    def load(self, arrays: Arrays, clients: int) -> list[Tensor]:
        own, first = self._own, dict[int, str]()
        names = {name: first.setdefault(id(own[name]), name) for name in arrays}  # tied weights have several
        self._copies = {
            name: _repeated(arrays[name], clients, self.device).requires_grad_(own[name].requires_grad)
            for name in first.values()
        }
        self._state = {name: self._copies[usual] for name, usual in names.items()}
        self._parameters = [tensor for tensor in self._copies.values() if tensor.requires_grad]
        return [parameter.detach() for parameter in self._parameters]

    def gradients(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor]:
        outputs = torch.vmap(partial(functional_call, self._model))(self._copies, batch.inputs)
        return _gradients(self._loss, batch, outputs, self._parameters)

    def state(self) -> dict[str, Tensor]:
        return self._state


def _own_rows(shard: Shard, epochs: int, width: int) -> np.ndarray:
    """The rows of each of a client's steps, with -1 for padding. They are drawn as in `training.train`."""
    count = len(shard.targets)
    shard.rng.integers(2**63)
    rows = np.full((epochs, -(-count // width) * width), -1)
    for epoch in rows:
        epoch[:count] = shard.rng.permutation(count)
    return rows.reshape(-1, width)


def _rows(shards: Sequence[Shard], training: Training) -> tuple[np.ndarray, np.ndarray]:
    """Steps × clients × examples: rows of the shards laid end to end, and which of them do not just pad."""
    counts = [len(shard.targets) for shard in shards]
    each = [_own_rows(shard, training.epochs, min(training.batch_size, max(counts))) for shard in shards]
    rows = np.full((max(map(len, each)), len(shards), each[0].shape[1]), -1)
    for at, own in enumerate(each):
        rows[: len(own), at] = own
    return rows.clip(0) + np.cumsum([0, *counts[:-1]])[:, None], rows >= 0


def train_together(
    stack: Stack, arrays: Arrays, shards: Sequence[Shard], training: Training, number: int
) -> list[tuple[dict[str, np.ndarray], float]]:
    """What `training.train` makes of `arrays` for each client, to rounding, with its mean loss."""
    rows, is_real = _rows(shards, training)
    sizes = is_real.sum(axis=2, keepdims=True)
    steps, longest = np.count_nonzero(sizes, axis=(0, 2)), sizes.max(axis=(1, 2)).tolist()
    features, indices, targets, shares = (
        torch.from_numpy(array).to(stack.device)
        for array in (
            np.concatenate([shard.features for shard in shards]),
            rows,
            np.concatenate([shard.targets for shard in shards])[rows],
            (is_real / sizes.clip(1)).astype(np.float32)[..., None],
        )
    )
    weights = stack.load(arrays, len(shards))
    received = [weight.clone() for weight in weights] if training.proximal_mu else []
    step, losses = optimizer(weights, training, number), torch.zeros_like(shares)
    ends, trained = set(steps.tolist()), {}
    for done, (length, *parts) in enumerate(zip(longest, indices, targets, shares, losses, strict=True), 1):
        chosen, wanted, share, loss = parts if length == rows.shape[2] else (p[:, :length] for p in parts)
        gradients, found = stack.gradients(Batch(features[chosen], wanted, share))
        loss.copy_(found)
        if received:
            drift = torch._foreach_sub(weights, received)
            gradients = torch._foreach_add(list(gradients), drift, alpha=training.proximal_mu)
        step(gradients)
        if done in ends:  # a client with fewer steps stays in the stack, but its result is taken now
            state = {name: tensor.numpy(force=True) for name, tensor in stack.state().items()}
            for at in np.flatnonzero(steps == done).tolist():
                trained[at] = {name: np.array(state[name][at], order="C") for name in arrays}
    means = torch.where(shares > 0, losses * shares, 0).sum(dim=(0, 2, 3)).cpu().numpy() / steps
    return [(trained[at], float(mean)) for at, mean in enumerate(means)]
