"""The built-in models, and the way in for a user's own. All of them return logits."""

import math

import torch
from torch import nn

from fedcouple import plugins
from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.tasks.task import Schema

HIDDEN_UNITS = 64


def build_model(config: Config, schema: Schema) -> nn.Module:
    """A new model, initialised from torch's global generator."""
    name = config.model.name
    if plugins.is_import_path(name):
        return _own_model(name, schema)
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


def _own_model(name: str, schema: Schema) -> nn.Module:
    build = plugins.load(name)
    try:
        model = build(schema.shape, len(schema.classes))
    except Exception as error:
        raise FedcoupleError(
            f"model.name: calling {name}(shape, classes) raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise FedcoupleError(f"model.name: {name} must return a torch.nn.Module, not {type(model).__name__}")
    _try_batch(name, model, schema)
    return model


def _try_batch(name: str, model: nn.Module, schema: Schema) -> None:
    """Fail here and not in a worker. This also gives lazy layers their parameters."""
    batch, expected = (2, *schema.shape), (2, len(schema.classes))
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            logits = model.eval()(torch.zeros(batch))
    except Exception as error:
        raise FedcoupleError(
            f"model.name: {name} fails on a float32 batch of shape {batch}: {error}"
        ) from error
    for module, training in modes:
        module.training = training
    found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    if found != expected:
        raise FedcoupleError(
            f"model.name: {name} must give one logit for each class, {expected} for two examples, not {found}"
        )
