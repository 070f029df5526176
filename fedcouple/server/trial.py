"""Tries the user's code with the settings, so that what cannot work fails here and not in a worker."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedcouple.config import Config, Training
from fedcouple.errors import FedcoupleError
from fedcouple.seeds import stream
from fedcouple.server.scores import own_metrics
from fedcouple.tasks.losses import loss_of
from fedcouple.tasks.models import seeded_model, seeding
from fedcouple.tasks.optimizers import optimizer
from fedcouple.tasks.task import Task
from fedcouple.tasks.training import train
from fedcouple.tasks.weights import arrays_of


@contextmanager
def _explained(failure: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FedcoupleError(f"{failure}: {error}{advice}") from error


def try_recipe(config: Config, task: Task) -> None:
    """Takes real steps on real examples, among them the extremes: a token id may exceed the vocabulary."""
    schema, settings = task.schema, config.model
    inputs = task.train.inputs.reshape(len(task.train), -1)
    examples = task.train.take([inputs.max(axis=1).argmax(), inputs.min(axis=1).argmin()])
    features, targets = schema.features(examples.inputs), schema.targets(examples.labels)
    model, name = seeded_model(config, schema), settings.name
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FedcoupleError(f"model.name: {name} has no parameter to train")
    with _explained(f"model.name: the state of {name} cannot be sent as arrays"):
        arrays_of(model)
    with _explained(f"model.name: {name} fails on the training examples"), torch.no_grad():
        outputs = model.eval()(torch.from_numpy(features))
    with _explained(f"model.loss: {settings.loss} fails on outputs of shape {tuple(outputs.shape)}"):
        loss = loss_of(settings, schema)
        if not loss(outputs.clone().requires_grad_(), torch.from_numpy(targets)).requires_grad:
            raise ValueError("its result has no gradient")
    with _explained(f"training.optimizer: {config.training.optimizer} cannot take a step"):
        optimizer([torch.ones(2, 2)], config.training, 1)([torch.ones(2, 2)])

    def step(size: int, advice: str = "") -> None:
        training: Training = config.training.model_copy(update={"epochs": 1, "batch_size": size})
        failure = f"model.name: {name} cannot train on a batch of shape {(size, *schema.shape)}"
        with _explained(failure, advice), seeding:
            train(model, features, targets, training, 1, stream(0, "trial"), loss=loss)

    step(2)
    smallest = config.data.examples_per_client or len(task.train) // config.federation.clients
    if 1 in (config.training.batch_size, smallest, *(group.batch_size for group in config.sites.values())):
        step(1, ". Raise training.batch-size and each client's examples above 1, or use GroupNorm")
    if settings.metrics:
        guesses = stream(0, "trial").standard_normal((len(task.test), schema.outputs), np.float32)
        own_metrics(settings.metrics, schema, guesses, task.test.labels)
