"""The built-in models, and the way in for a user's own. None of them ends in an activation."""

import math
import threading

import numpy as np
import torch
from torch import nn

from fedcouple import plugins
from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.tasks.task import Schema
from fedcouple.tasks.weights import arrays_of, keep_frozen_local, load_arrays, local_names

HIDDEN_UNITS = 64
seeding = threading.Lock()  # torch has one generator, and a sweep's jobs share the process


def seeded_model(config: Config, schema: Schema, seed: int = 0) -> nn.Module:
    """Frozen parameters never travel, so they are those of seed 0 in every process."""
    with seeding:
        torch.manual_seed(seed)
        model = build_model(config, schema)
    if seed and local_names(model):
        arrays, model = arrays_of(model), seeded_model(config, schema)
        load_arrays(model, arrays)
    return model


def build_model(config: Config, schema: Schema) -> nn.Module:
    """A new model, initialised from torch's global generator."""
    name = config.model.name
    if plugins.is_import_path(name):
        return _own_model(config, schema)
    if name != "default":
        raise FedcoupleError(
            f'model.name must be "default" or an import path such as task.py:model, not {name!r}'
        )
    if schema.integers:
        raise FedcoupleError('data.inputs = "integers" needs a model of your own; set model.name')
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
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), schema.outputs))


def _three_stage_cnn(schema: Schema) -> nn.Sequential:
    """Their CIFAR-10 model, without its softmax."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        for channels in (before, after):
            layers += [nn.Conv2d(channels, after, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(after)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.Linear(128, schema.outputs))


def _perceptron(schema: Schema) -> nn.Sequential:
    return nn.Sequential(
        *([nn.Flatten()] if len(schema.shape) > 1 else []),
        nn.Linear(math.prod(schema.shape), HIDDEN_UNITS),
        nn.ReLU(),
        nn.Linear(HIDDEN_UNITS, schema.outputs),
    )


def _own_model(config: Config, schema: Schema) -> nn.Module:
    name = config.model.name
    build = plugins.load(name)
    try:
        model = build(schema.shape, schema.outputs)
    except Exception as error:
        raise FedcoupleError(
            f"model.name: calling {name}(shape, outputs) raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise FedcoupleError(f"model.name: {name} must return a torch.nn.Module, not {type(model).__name__}")
    _try_predicting(name, model, schema)
    if not config.model.send_frozen:
        keep_frozen_local(model)
    return model


def _try_predicting(name: str, model: nn.Module, schema: Schema) -> None:
    """This also gives lazy layers their parameters, and a model of another precision its inputs in that."""
    modes = [(module, module.training) for module in model.modules()]
    batch = torch.from_numpy(schema.features(np.zeros((2, *schema.shape))))
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    try:
        with torch.no_grad():
            try:
                outputs = model.eval()(batch)
            except RuntimeError:
                if schema.integers or dtype == torch.float32:
                    raise
                model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
                outputs = model(batch)
    except Exception as error:
        embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        advice = '. For token ids, set data.inputs = "integers"' * (embeds and not schema.integers)
        given = f"{'an int64' if schema.integers else 'a float32'} batch of shape {tuple(batch.shape)}"
        raise FedcoupleError(f"model.name: {name} fails on {given}: {error}{advice}") from error
    for module, training in modes:
        module.training = training
    found = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
    if found != (2, schema.outputs) and (found, schema.outputs) != ((2,), 1):
        what = {"binary": "one logit", "regression": "one value for each target"}
        is_binary = found in ((2,), (2, 1)) and (schema.task, schema.outputs) == ("multi-class", 2)
        advice = '; for one logit, set data.task = "binary"' * is_binary
        raise FedcoupleError(
            f"model.name: {name} must give {what.get(schema.task, 'one logit for each class')}, "
            f"{(2, schema.outputs)} for two examples, not {found}{advice}"
        )
