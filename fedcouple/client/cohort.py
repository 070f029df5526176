"""Trains a cohort of simulated clients as one batched model, where that is faster.

The choice depends on the settings, the model and the device, never on the number of workers: batched and
plain training differ by rounding, and a seed must give one model.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcouple.client.local import Fitted, LocalClient, Work
from fedcouple.config import OPTIMIZERS, Config, Training
from fedcouple.defence.layout import Arrays
from fedcouple.scenario.truth import FLIP, attacks_in
from fedcouple.tasks.batched import Mapped, Perceptrons, Shard, Stack, train_together
from fedcouple.tasks.perceptron import layers_of
from fedcouple.tasks.task import Examples
from fedcouple.tasks.weights import arrays_of

MAX_CLIENTS = 16
# Of weights in a cohort. Past this on a CPU, arithmetic outweighs Python, and more cores do better.
MAX_VALUES = {"cpu": 2**17, "cuda": 2**25}
# A mapped step costs about three plain ones. On a CPU, long training is better spread over the cores.
MIN_MAPPED_CLIENTS, MAX_MAPPED_STEPS = 4, 100
TOLERANCE = 1e-3  # the relative change in an update that rounding can explain
_DATA_ATTACKS = (FLIP, "backdoor", "model-replacement")  # without options, they train once and plainly


@dataclass(frozen=True)
class Batching:
    stack: Stack
    clients: int  # the most in a cohort


class _FitCalled(BaseException):
    """Stops a rehearsal."""


class CohortClient(LocalClient):
    """A client whose first `fit` can be done beforehand, together with others'."""

    fitted: tuple[Examples, Fitted] | None = None
    _is_rehearsing = False

    def fit(
        self, arrays: Arrays, examples: Examples, number: int, training: Training, **hooks: Any
    ) -> Fitted:
        is_usual = training == self.config.training and not any(hooks.values())
        if self._is_rehearsing:
            raise _FitCalled(examples if is_usual else None)
        fitted, self.fitted = self.fitted, None
        if fitted and is_usual and _are_equal(fitted[0], examples):
            return fitted[1]
        return super().fit(arrays, examples, number, training, **hooks)

    def examples_in(self, arrays: Arrays, number: int) -> Examples | None:
        """What it will train on in a round, or None if it will do more than plain training."""
        config = self.config
        if not (self.attacker and attacks_in(config.attack, config.seed, self.index, number)):
            return self.examples
        if config.attack.name in _DATA_ATTACKS and not config.attack.model_extra:
            self._is_rehearsing = True
            try:
                self.train(arrays, number, config.training)
            except _FitCalled as call:
                return call.args[0]
            finally:
                self._is_rehearsing = False
        return None


def _are_equal(one: Examples, other: Examples) -> bool:
    return one is other or all(map(np.array_equal, vars(one).values(), vars(other).values(), strict=True))


def _has_stackable_recipe(config: Config) -> bool:
    """Whether each step treats every weight and every example by itself, in float32."""
    training = config.training
    is_own = config.model.loss or training.optimizer_options or training.optimizer not in OPTIMIZERS
    is_perturbed = training.gradient_clip or training.gradient_noise or training.update_noise
    return training.precision == "float32" and not (is_own or is_perturbed)


def choose_batching(client: LocalClient) -> Batching | None:
    """How to batch the federation that an honest client belongs to, or None to train one by one."""
    model, training = client.model, client.config.training
    if not _has_stackable_recipe(client.config):
        return None
    parameters = list(model.parameters())
    if any(parameter.dtype != torch.float32 for parameter in parameters):
        return None
    device = parameters[0].device
    room = min(MAX_CLIENTS, MAX_VALUES[device.type] // sum(parameter.numel() for parameter in parameters))
    if layers := layers_of(model, client.schema.shape):
        return Batching(Perceptrons(layers, client.loss, device), max(1, room))
    steps = training.epochs * len(client.examples) / training.batch_size
    convolves = any(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules())
    if room < MIN_MAPPED_CLIENTS or (device.type == "cpu" and (convolves or steps > MAX_MAPPED_STEPS)):
        return None
    return Batching(mapped, room) if (mapped := _faithfully_mapped(client)) else None


def _faithfully_mapped(client: LocalClient) -> Mapped | None:
    """Dropout, control flow on values or a buffer that is replaced can each rule `vmap` out."""
    arrays, examples = arrays_of(client.model), client.examples.take(slice(8))
    # SGD, because Adam would magnify the rounding in a gradient that is next to 0.
    training = Training.model_validate({"epochs": 2, "batch-size": 8})
    try:
        works = [client.work(examples, 1, training) for _ in range(2)]
        pair = [Shard(work.features, work.targets, work.rng) for work in works]
        stack = Mapped(client.model, client.loss)
        (mapped, _), _ = train_together(stack, arrays, pair, works[0].training, 1)
        plain, _ = client.fit(arrays, examples, 1, training)
    except Exception:  # from a user's model, so it can be anything
        return None
    error, update = (
        np.linalg.norm(
            [np.linalg.norm(np.subtract(plain[name], other[name], dtype=float)) for name in arrays]
        )
        for other in (mapped, arrays)
    )
    return stack if error <= TOLERANCE * update else None


def fit_together(batching: Batching, clients: Sequence[CohortClient], arrays: Arrays, number: int) -> None:
    """Fits those that it can. The others train by themselves."""
    stack = batching.stack
    groups: dict[tuple[int, int, float, int], list[tuple[CohortClient, Examples, Work]]] = defaultdict(list)
    for client in clients:
        if examples := client.examples_in(arrays, number):
            own = (work := client.work(examples, number, client.config.training)).training
            size = 0 if stack.pads else len(examples)
            if size % own.batch_size != 1:  # for a model that needs more, plain training skips such a batch
                groups[own.epochs, own.batch_size, own.learning_rate, size].append((client, examples, work))
    for group in groups.values():
        if stack.pads or len(group) >= MIN_MAPPED_CLIENTS:
            shards = [Shard(work.features, work.targets, work.rng) for *_, work in group]
            found = train_together(stack, arrays, shards, group[0][2].training, number)
            for (client, examples, _), fitted in zip(group, found, strict=True):
                client.fitted = examples, fitted
