"""Batched training, against the same ClientApp answering one instruction at a time."""

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict

from fedcouple.client import app
from fedcouple.client.local import LocalClient
from fedcouple.server.checks import checked_config
from fedcouple.server.clients import client_settings
from fedcouple.tasks.batched import Mapped, Perceptrons, Shard, train_together
from fedcouple.tasks.weights import arrays_of
from tests.support import arrays_in, flattened, record_of

OWN = """
import numpy as np, torch
from torch import nn
from torch.nn import functional as F

class Functional(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.last, self.first, self.middle = nn.Linear(8, classes), nn.Linear(shape[0], 16), nn.Linear(16, 8)
    def forward(self, x):
        return self.last(self.middle(F.relu(self.first(x.flatten(1)))).relu())

class Capped(Functional):
    def forward(self, x):
        return super().forward(x).clamp(max=0.3)

class Branching(Functional):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)

class Tied(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, classes)
        self.b.weight = self.a.weight
    def forward(self, x):
        return self.out(self.b(self.a(x).relu()).relu())

def around(middle):
    return lambda shape, classes: nn.Sequential(nn.Linear(shape[0], 16), *middle(), nn.Linear(16, classes))

normed = around(lambda: [nn.BatchNorm1d(16), nn.Tanh()])
twice = around(lambda: 2 * [nn.Linear(16, 16), nn.ReLU()])
dropping = around(lambda: [nn.ReLU(), nn.Dropout()])

def hooked(shape, classes):
    model = Functional(shape, classes)
    model.first.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model

def convolving(shape, classes):
    stages = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(36, classes))
"""
EVEN, UNEVEN = "data.examples-per-client=45", "data.partition=dirichlet"
CASES = {
    "clients of many sizes": ([UNEVEN], Perceptrons),
    "full batches": ([UNEVEN, "training.batch-size=100000", "training.momentum=0.0"], Perceptrons),
    "batches of one": (["training.batch-size=1", "training.learning-rate=0.01"], Perceptrons),
    "FedProx": ([UNEVEN, "training.proximal-mu=0.5", "training.weight-decay=0.1"], Perceptrons),
    "AdamW": ([UNEVEN, "training.optimizer=adamw", "training.learning-rate=0.001"], Perceptrons),
    "sites": (["sites.a.share=0.4", "sites.a.epochs=1", "sites.a.label-noise=0.5"], Perceptrons),
    "flippers": (["attack.start=1", "attack.malicious=0.5", "attack.scale=2.0"], Perceptrons),
    "a forward of its own": (["model.name={own}:Functional"], Perceptrons),
    "a clamp": ([EVEN, "model.name={own}:Capped"], Mapped),
    "a hook": ([EVEN, "model.name={own}:hooked"], Mapped),
    "tied weights": ([EVEN, "model.name={own}:Tied"], Mapped),
    "BatchNorm": ([EVEN, "model.name={own}:normed"], Mapped),
    "dropout": (["model.name={own}:dropping"], None),
    "control flow": (["model.name={own}:Branching"], None),
    "a convolution": (["model.name={own}:convolving"], None),
    "clipping": (["training.gradient-clip=0.1"], None),
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("own") / "cohort_models.py").write_text(OWN)
    return file


def instructions(config, seats=8):
    settings = client_settings(config)
    model = record_of(arrays_of(app.simulated_client(settings, 0).model))
    configs = (ConfigRecord({"settings": settings, "client": at, "server-round": 3}) for at in range(seats))
    return [
        Message(RecordDict({"arrays": model, "config": c}), 2 + at, "train") for at, c in enumerate(configs)
    ]


def assert_agree(start, plain, batched):
    assert [(n, a.shape, a.dtype) for n, a in batched.items()] == [
        (n, a.shape, a.dtype) for n, a in plain.items()
    ]
    error, update = (np.linalg.norm(flattened(plain) - flattened(other)) for other in (batched, start))
    assert error < 1e-3 * update
    assert all(batched[name] == values for name, values in plain.items() if values.dtype.kind == "i")


def compare(config, monkeypatch):
    """How many clients trained by themselves in a cohort."""
    asked, alone, fit = instructions(config), [], LocalClient.fit
    expected = [app.train(message, None) for message in asked]
    monkeypatch.setattr(LocalClient, "fit", lambda *given, **hooks: alone.append(1) or fit(*given, **hooks))
    for message, plain, batched in zip(asked, expected, app.answer(asked), strict=True):
        assert_agree(*(arrays_in(m.content["arrays"]) for m in (message, plain, batched)))
        assert dict(batched.content["metrics"]) == pytest.approx(dict(plain.content["metrics"]), rel=1e-4)
    return len(alone)


@pytest.mark.parametrize("case", CASES)
def test_a_cohort_replies_as_its_clients_would_alone(case, own, monkeypatch):
    overrides, kind = CASES[case]
    config = checked_config("digits", [override.format(own=own) for override in overrides])
    chosen = app.batching(client_settings(config))
    assert (chosen and type(chosen.stack)) is kind
    assert compare(config, monkeypatch) == (0 if kind else 8)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_other_tasks_are_batched_under_their_own_loss(task, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(300, 4))
    rows[:, 3] = rows[:, 0] > 0 if task == "binary" else rows[:, 0] * rows[:, 1]
    np.savetxt(tmp_path / "table.csv", rows, "%g", ",", header="a,b,c,y", comments="")
    (tmp_path / "c.toml").write_text(f'data = {{ path = "table.csv", label = "y", task = "{task}" }}')
    assert compare(checked_config(str(tmp_path / "c.toml"), ["data.size-spread=0.5"]), monkeypatch) == 0


def test_a_layer_that_is_used_twice_trains_rightly_batched_or_not(own, monkeypatch):
    compare(checked_config("digits", [EVEN, f"model.name={own}:twice"]), monkeypatch)


def test_an_attacker_that_does_more_than_train_is_left_out(monkeypatch):
    config = checked_config("digits", ["attack.start=1", "attack.malicious=1", "attack.freeze-output=true"])
    assert compare(config, monkeypatch) == 8


def test_a_convolution_can_be_mapped_as_it_is_on_a_gpu(own):
    config = checked_config("digits", [f"model.name={own}:convolving"])
    clients = [app.simulated_client(client_settings(config), index) for index in range(2)]
    start, works = arrays_of(clients[0].model), [c.work(c.examples, 1, config.training) for c in clients]
    assert clients[0].model[1].weight.is_contiguous(memory_format=torch.channels_last)
    shards = [Shard(work.features, work.targets, work.rng) for work in works]
    found = train_together(Mapped(clients[0].model, clients[0].loss), start, shards, config.training, 1)
    for client, (batched, _) in zip(clients, found, strict=True):
        assert_agree(start, client.train(start, 1, config.training)[0], batched)
