from pathlib import Path

import numpy as np
import pytest
import torch

from fedcouple.config import Config, Data, Model
from fedcouple.errors import FedcoupleError
from fedcouple.server.trial import try_recipe
from fedcouple.tasks.loading import load_task
from fedcouple.tasks.models import build_model
from fedcouple.tasks.task import Examples, Schema, Task

EXAMPLE = Path(__file__).parents[2] / "examples" / "own-task" / "spirals.py"


def schema_of(shape, classes=10):
    return Schema(tuple(map(str, range(classes))), shape)


@pytest.mark.parametrize(
    ("name", "schema", "parameters"),
    [
        ("fashion-mnist", schema_of((1, 28, 28)), 29_034),
        ("cifar10", schema_of((3, 32, 32)), 551_466),
        ("lfw", schema_of((3, 32, 32), 62), 551_466 + 52 * 129),
        ("digits", schema_of((64,)), 65 * 64 + 65 * 10),
    ],
)
def test_published_sizes(name, schema, parameters):
    model = build_model(Config(data=Data(name=name)), schema)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert isinstance(model[-1], torch.nn.Linear)
    assert model(torch.zeros(2, *schema.shape)).shape == (2, len(schema.classes))


@pytest.mark.parametrize("shape", [(1,), (3, 64, 43), (4, 4, 7), (1, 2, 50), (2, 3, 4, 5)])
def test_the_default_model_trains_on_one_example_of_any_shape(shape):
    assert build_model(Config(), schema_of(shape, 3)).train()(torch.zeros(1, *shape)).shape == (1, 3)


def own_model(tmp_path, expression):
    file = tmp_path / f"{tmp_path.name}.py"
    file.write_text(f"from torch import nn\n\ndef model(shape, classes):\n    return {expression}\n")
    config, schema = Config(model=Model(name=f"{file}:model")), schema_of((5,), 3)
    examples = Examples(np.zeros((30, 5), np.float32), np.arange(30) % 3)
    try_recipe(config, Task(schema, examples, examples))
    return build_model(config, schema)


def test_an_own_model_comes_back_initialised_and_untrained(tmp_path):
    model = own_model(tmp_path, "nn.Sequential(nn.BatchNorm1d(shape[0]), nn.LazyLinear(classes))")
    assert model[1].weight.shape == (3, 5)
    assert model.training
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("None", "must return a torch.nn.Module, not NoneType"),
        ("1 / 0", "raised ZeroDivisionError"),
        ("nn.Linear(4, 3)", r"fails on a float32 batch of shape \(2, 5\)"),
        ("nn.Linear(5, 1)", r"\(2, 3\) for two examples, not \(2, 1\)"),
        ("nn.LSTM(5, 3)", "not tuple"),
        ("nn.Linear(5, 3).requires_grad_(False)", "no parameter to train"),
        ("nn.Sequential(nn.Linear(5, 3), nn.Sigmoid(), nn.ReLU(inplace=True))", "cannot train.*inplace"),
    ],
)
def test_a_wrong_own_model(tmp_path, expression, message):
    with pytest.raises(FedcoupleError, match=message):
        own_model(tmp_path, expression)


def test_an_unknown_model_name():
    with pytest.raises(FedcoupleError, match="import path"):
        build_model(Config(model=Model(name="resnet")), schema_of((5,)))


def test_the_example_task_can_be_learned():
    config = Config(data=Data(name=f"{EXAMPLE}:data"), model=Model(name=f"{EXAMPLE}:model"))
    task = load_task(config.data)
    torch.manual_seed(0)
    model = build_model(config, task.schema)
    train, test = (torch.from_numpy(task.schema.features(part.inputs)) for part in (task.train, task.test))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(train[::8]), torch.tensor(task.train.labels[::8])).backward()
        optimiser.step()
    assert (model(test).argmax(1).numpy() == task.test.labels).mean() > 0.9
