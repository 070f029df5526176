"""The built-in models, and the way in for a user's own. All of them return logits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fedcouple import plugins
from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.tasks.task import Schema
from fedcouple.tasks.weights import arrays_of

HIDDEN_UNITS = 64


def build_model(config: Config, schema: Schema) -> nn.Module:
    """A new model, initialised from torch's global generator."""
    name = config.model.name
    if plugins.is_import_path(name):
        return _own_model(config, schema)
    if name != "default":
        raise FedcoupleError(
            f'model.name must be "default" or an import path such as task.py:model, not {name!r}'
        )
    if config.data.name in ("cifar10", "lfw"):
        return _three_stage_cnn(schema)
    if len(schema.shape) == 3 and min(schema.shape[1:]) >= 4:
        return _two_stage_cnn(schema)
    return _perceptron(schema)


def _two_stage_cnn(schema: Schema) -> nn.Sequential:
    """The Fashion-MNIST model of Tolpegin et al. (ESORICS 2020), for images of any size."""
    channels, height, width = schema.shape
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32)):
        layers += [nn.Conv2d(before, after, 5, padding=2), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), len(schema.classes))
    )


def _three_stage_cnn(schema: Schema) -> nn.Sequential:
    """Their CIFAR-10 model, without its softmax."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        for channels in (before, after):
            layers += [nn.Conv2d(channels, after, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(after)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.Linear(128, len(schema.classes)))


def _perceptron(schema: Schema) -> nn.Sequential:
    return nn.Sequential(
        *([nn.Flatten()] if len(schema.shape) > 1 else []),
        nn.Linear(math.prod(schema.shape), HIDDEN_UNITS),
        nn.ReLU(),
        nn.Linear(HIDDEN_UNITS, len(schema.classes)),
    )


def _own_model(config: Config, schema: Schema) -> nn.Module:
    name = config.model.name
    build = plugins.load(name)
    try:
        model = build(schema.shape, len(schema.classes))
    except Exception as error:
        raise FedcoupleError(
            f"model.name: calling {name}(shape, classes) raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise FedcoupleError(f"model.name: {name} must return a torch.nn.Module, not {type(model).__name__}")
    # A model that cannot work fails here, with the settings, and not in a worker.
    _try_predicting(name, model, schema)
    _try_training(name, model, (2, *schema.shape), "")
    if 1 in (config.training.batch_size, config.data.examples_per_client):
        advice = ". Raise training.batch-size and data.examples-per-client above 1, or use GroupNorm"
        _try_training(name, model, (1, *schema.shape), advice)
    return model


@contextmanager
def _trial(model: nn.Module, failure: str, advice: str = "") -> Iterator[None]:
    """Explains whatever the model raises, and gives it its modes back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    except Exception as error:
        raise FedcoupleError(f"model.name: {failure}: {error}{advice}") from error
    for module, training in modes:
        module.training = training


def _try_predicting(name: str, model: nn.Module, schema: Schema) -> None:
    """This also gives lazy layers their parameters."""
    batch, expected = (2, *schema.shape), (2, len(schema.classes))
    with _trial(model, f"{name} fails on a float32 batch of shape {batch}"), torch.no_grad():
        logits = model.eval()(torch.zeros(batch))
    found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    if found != expected:
        raise FedcoupleError(
            f"model.name: {name} must give one logit for each class, {expected} for two examples, not {found}"
        )


def _try_training(name: str, model: nn.Module, batch: tuple[int, ...], advice: str) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise FedcoupleError(f"model.name: {name} has no parameter to train")
    with _trial(model, f"the state of {name} cannot be sent as arrays"):
        arrays_of(model)
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    with _trial(model, f"{name} cannot train on a batch of shape {batch}", advice):
        loss = nn.functional.cross_entropy(model.train()(torch.zeros(batch)), torch.zeros(batch[0]).long())
        torch.autograd.grad(loss, parameters, allow_unused=True)
    for key, buffer in buffers.items():
        model.get_buffer(key).detach().copy_(buffer)
