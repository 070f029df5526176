"""Each recipe against a plain torch.optim loop, and frozen parameters that stay where they are."""

import copy
import json

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from torch import nn

from fedcouple.client.local import LocalClient
from fedcouple.config import Config, Training
from fedcouple.errors import FedcoupleError
from fedcouple.server.evaluation import initial_model
from fedcouple.strategies.codec import to_record
from fedcouple.tasks.optimizers import learning_rate
from fedcouple.tasks.task import Examples, Schema
from fedcouple.tasks.training import train
from fedcouple.tasks.weights import arrays_of, load_arrays, local_checksum

SCHEMA = Schema(tuple("abc"), (5,))
EXAMPLES = Examples(np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32), np.arange(30) % 3)
RATE = 0.05


def network(shape=(5,), outputs=3):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Tanh(), nn.Linear(8, outputs))


def on_a_frozen_base(shape, outputs):
    model = network()
    model[0].requires_grad_(False)
    return model


def in_bfloat16(shape, outputs):
    return network().bfloat16()


@pytest.fixture
def configure(monkeypatch):
    monkeypatch.setattr("fedcouple.plugins.load", lambda name: globals()[name.partition(":")[2]])
    return lambda model, more=(), **rest: Config.model_validate(
        {"model": {"name": f"own:{model.__name__}", **dict(more)}, **rest}
    )


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"weight-decay": 0.1}, lambda p: torch.optim.SGD(p, RATE, momentum=0.5, weight_decay=0.1)),
        ({"proximal-mu": 2.0}, lambda p: torch.optim.SGD(p, RATE, momentum=0.5)),
        ({"precision": "bfloat16"}, lambda p: torch.optim.SGD(p, RATE, momentum=0.5)),
        ({"optimizer-options": {"nesterov": True}}, lambda p: torch.optim.SGD(p, RATE, 0.5, nesterov=True)),
        ({"optimizer": "adam", "weight-decay": 0.1}, lambda p: torch.optim.Adam(p, RATE, weight_decay=0.1)),
        ({"optimizer": "adamw", "weight-decay": 0.1}, lambda p: torch.optim.AdamW(p, RATE, weight_decay=0.1)),
        (
            {"optimizer": "adamw", "optimizer-options": {"betas": [0.5, 0.9]}},
            lambda p: torch.optim.AdamW(p, RATE, (0.5, 0.9), weight_decay=0),
        ),
        ({"optimizer": "torch.optim:RMSprop"}, lambda p: torch.optim.RMSprop(p, RATE)),
    ],
)
def test_a_round_equals_a_plain_loop(settings, reference):
    training = Training.model_validate({"learning-rate": RATE, "epochs": 2, **settings})
    torch.manual_seed(0)
    plain = network()
    model, received = copy.deepcopy(plain), copy.deepcopy(plain).requires_grad_(False)
    train(model, EXAMPLES.inputs, EXAMPLES.labels, training, 1, np.random.default_rng(1))

    rng, optimizer = np.random.default_rng(1), reference(plain.parameters())
    rng.integers(2**63)
    for rows in np.concatenate([rng.permutation(30) for _ in range(2)]).reshape(-1, 10):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled="precision" in settings):
            logits = plain(torch.tensor(EXAMPLES.inputs[rows]))
        loss = nn.functional.cross_entropy(logits.float(), torch.tensor(EXAMPLES.labels[rows]))
        pairs = zip(plain.parameters(), received.parameters(), strict=True)
        (loss + training.proximal_mu / 2 * sum((a - b).square().sum() for a, b in pairs)).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-6, rtol=1e-5)


def test_hooks_change_the_loss_and_the_gradients():
    def trained(rate, **hooks):
        torch.manual_seed(0)
        model, training = network(), Training.model_validate({"learning-rate": rate})
        train(model, EXAMPLES.inputs, EXAMPLES.labels, training, 1, np.random.default_rng(1), **hooks)
        return model.state_dict()

    def double(model):
        for parameter in model.parameters():
            parameter.grad *= 2

    torch.testing.assert_close(trained(0.1, penalty=lambda model, loss: 2 * loss), trained(0.2))
    torch.testing.assert_close(trained(0.1, before_step=double), trained(0.2))


def test_the_cosine_is_torchs_over_the_runs_rounds_and_then_stays():
    config = Config.model_validate({"training": {"schedule": "cosine"}, "federation": {"rounds": 8}})
    optimizer = torch.optim.SGD(network().parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for number in range(1, 9):
        assert learning_rate(config.training, number) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert learning_rate(config.training, 12) == learning_rate(config.training, 8)
    assert config.as_dict()["training"]["schedule-rounds"] == 8


def test_a_site_imports_no_optimiser_that_only_the_server_names(tmp_path):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    told, arrays = (
        Training(optimizer=f"{tmp_path}/planted.py:RMSprop"),
        arrays_of(initial_model(Config(), SCHEMA)),
    )
    with pytest.raises(FedcoupleError, match=r"set training\.optimizer"):
        LocalClient(Config(), SCHEMA, EXAMPLES, 0, False, deployed=True).train(arrays, 1, told)
    own = Config(training=Training(optimizer="torch.optim:RMSprop"))
    deployed = LocalClient(own, SCHEMA, EXAMPLES, 0, False, deployed=True).train(arrays, 1, told)
    assert deployed[1] == LocalClient(own, SCHEMA, EXAMPLES, 0, False).train(arrays, 1, own.training)[1]
    assert not (tmp_path / "ran").exists()


def test_frozen_parameters_never_travel_and_are_the_same_under_any_seed(configure):
    servers = [initial_model(configure(on_a_frozen_base, seed=seed), SCHEMA) for seed in (1, 2)]
    client = LocalClient(configure(on_a_frozen_base, seed=3), SCHEMA, EXAMPLES, 0, False)
    sent = arrays_of(servers[0])
    assert list(sent) == list(client.train(sent, 1, Training())[0]) == ["2.weight", "2.bias"]
    assert all(torch.equal(server[0].weight, client.model[0].weight) for server in servers)
    assert not torch.equal(servers[0][2].weight, servers[1][2].weight)
    everything = arrays_of(initial_model(configure(on_a_frozen_base, {"send-frozen": True}), SCHEMA))
    assert len(everything) == 4
    with pytest.raises(FedcoupleError, match="send-frozen"):
        load_arrays(servers[0], everything)
    with pytest.raises(FedcoupleError, match=r"Only one of them has 2\.bias"):
        load_arrays(servers[0], {"2.weight": sent["2.weight"]})


def test_a_site_with_another_base_refuses_to_train(configure):
    server = initial_model(configure(on_a_frozen_base), SCHEMA)
    client = LocalClient(configure(on_a_frozen_base), SCHEMA, EXAMPLES, 0, False, deployed=True)

    def reply():
        told = ConfigRecord({"server-round": 1, "frozen": json.dumps(local_checksum(server))})
        content = RecordDict({"arrays": to_record(arrays_of(server)), "config": told})
        return client.reply(Message(content, 2, "train"), Training())

    assert reply().has_content()
    server[0].weight.neg_()
    with pytest.raises(FedcoupleError, match="frozen parameters differ"):
        reply()


def test_a_bfloat16_model_sends_an_update_that_its_rounding_would_hide(configure):
    config = configure(in_bfloat16, training={"learning-rate": 1e-4})
    start = arrays_of(network())  # as after averaging: between bfloat16's values
    narrow = LocalClient(config, SCHEMA, EXAMPLES, 0, False).train(start, 1, config.training)[0]
    wide = LocalClient(configure(network), SCHEMA, EXAMPLES, 0, False).train(start, 1, config.training)[0]
    for name, values in start.items():
        assert np.linalg.norm(narrow[name] - wide[name]) < 0.1 * np.linalg.norm(wide[name] - values)
