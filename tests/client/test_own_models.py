"""A model that passes the settings check trains, and is scored as it is."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from fedcouple.client.local import LocalClient
from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.server.evaluation import Evaluator, initial_model
from fedcouple.server.trial import try_recipe
from fedcouple.tasks.task import Examples, Schema, Task
from fedcouple.tasks.weights import arrays_of, load_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")

SCHEMA = Schema(("dark", "light"), (1, 4, 4))
LABELS = np.arange(1025) % 2  # one more than a batch of the evaluation
INPUTS = np.random.default_rng(0).normal(LABELS[:, None, None, None] - 0.5, 0.3, (1025, 1, 4, 4))
EXAMPLES = Examples(INPUTS.astype(np.float32), LABELS)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.out = nn.Sequential(nn.Conv2d(1, 4, 4), nn.BatchNorm2d(4)), nn.Linear(4, 2)

    def forward(self, images):
        return self.out((self.block(images) - 3 * self.block[0](images)).flatten(1))


def one_pixel(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Conv2d(1, 4, 4)), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


def in_bfloat16():
    return nn.Sequential(Apply(torch.Tensor.bfloat16), nn.Flatten(), nn.Linear(16, 2).bfloat16())


MODELS = {
    "BatchNorm1d": lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 2)),
    "BatchNorm2d": one_pixel,
    "BatchNorm3d": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 1)), nn.Conv3d(1, 2, (1, 4, 4)), nn.BatchNorm3d(2), nn.Flatten()
    ),
    "BatchNorm1d along a row": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(16, 2)
    ),
    "weight norm by hook": lambda: one_pixel(nn.utils.weight_norm),
    "spectral norm by hook": lambda: one_pixel(nn.utils.spectral_norm),
    "parametrised": lambda: one_pixel(parametrizations.spectral_norm),
    "pruned": lambda: one_pixel(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
    "reaches into a block": Shortcut,
    "squeezes": lambda: nn.Sequential(nn.Conv2d(1, 2, 4), Apply(torch.squeeze)),
    "bfloat16": in_bfloat16,
}


@pytest.fixture
def configure(monkeypatch):
    def config(kind, **training):
        monkeypatch.setattr("fedcouple.plugins.load", lambda _: lambda shape, classes: MODELS[kind]())
        return Config.model_validate({"model": {"name": f"own:{kind}"}, "training": training})

    return config


def trained(config, examples):
    first = arrays_of(initial_model(config, SCHEMA))
    client = LocalClient(config, SCHEMA, EXAMPLES.take(slice(examples)), 0, False)
    return first, client.train(first, 1, config.training)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_it_learns_with_one_example_left_over(configure, kind):
    config = configure(kind, epochs=5, **{"learning-rate": 0.05})
    _, arrays = trained(config, 41)
    evaluator = Evaluator(initial_model(config, SCHEMA), Task(SCHEMA, EXAMPLES, EXAMPLES))
    plain = MODELS[kind]().eval()
    load_arrays(plain, arrays)
    accuracy = (plain(torch.tensor(EXAMPLES.inputs)).argmax(1).numpy() == LABELS).mean()
    assert evaluator.evaluate(arrays)[0]["accuracy"] == pytest.approx(accuracy, abs=1e-6)
    assert accuracy > 0.9


@pytest.mark.parametrize("kind", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_batches_of_one_are_refused_where_batch_norm_would_see_one_value(configure, kind):
    with pytest.raises(FedcoupleError, match=r"cannot train on a batch of shape \(1, .*training\.batch-size"):
        try_recipe(configure(kind, **{"batch-size": 1}), Task(SCHEMA, EXAMPLES, EXAMPLES))


def test_batches_of_one_train_where_it_sees_more(configure):
    _, arrays = trained(configure("BatchNorm1d along a row", **{"batch-size": 1}), 7)
    assert arrays["1.num_batches_tracked"] == 7


def test_steps_too_small_for_bfloat16_add_up(configure):
    first, last = trained(configure("bfloat16", momentum=0.0, **{"learning-rate": 1e-4}), 1000)
    large = np.abs(first["2.weight"]) > 0.125  # these are 2⁻¹⁰ apart, and a step is under a tenth of that
    assert (last["2.weight"] != first["2.weight"])[large].all()
