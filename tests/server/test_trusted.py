import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from fedcouple.config import Config
from fedcouple.errors import SettingsError
from fedcouple.seeds import stream
from fedcouple.server.catalogue import RULES, build_strategy
from fedcouple.server.checks import checked_config
from fedcouple.server.evaluation import initial_model
from fedcouple.server.trusted import TrustedTrainer, trusted_set
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.task import Examples, Schema, Task
from fedcouple.tasks.training import train
from fedcouple.tasks.weights import arrays_of
from tests.support import assert_same_model, play_round

INPUTS = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
ALL = Examples(INPUTS, INPUTS[:, :3].argmax(axis=1))
TASK = Task(Schema(("0", "1", "2"), (5,)), ALL.take(slice(200)), ALL.take(slice(200, 250)))


def config(**sections):
    return Config.model_validate(sections)


def rows_of(examples):
    return [INPUTS.tolist().index(row) for row in examples.inputs.tolist()]


def saved(folder, rows):
    np.savez(folder / "trusted.npz", x=ALL.inputs[rows], y=ALL.labels[rows])
    return str(folder / "trusted.npz")


def test_the_set_is_drawn_from_the_training_set_by_the_seed():
    first, again, other = (rows_of(trusted_set(config(seed=seed), TASK, 30, None)) for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) == 30 and max(first) < 200


def test_copies_of_test_examples_are_never_drawn():
    leaky = Task(TASK.schema, ALL.take(slice(180, 250)), TASK.test)
    assert rows_of(trusted_set(config(), leaky, 20, None)) == list(range(180, 200))
    with pytest.raises(SettingsError, match="21 are wanted, but only 20"):
        trusted_set(config(), leaky, 21, None)


def test_a_path_gives_all_of_its_examples_or_some(tmp_path):
    path = saved(tmp_path, slice(250, 300))
    assert rows_of(trusted_set(config(), TASK, None, path)) == list(range(250, 300))
    assert len(trusted_set(config(), TASK, 7, path)) == 7


def test_a_path_that_overlaps_the_test_set_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="trusted-path: 2 of its 52 examples are in the test set"):
        trusted_set(config(), TASK, None, saved(tmp_path, slice(248, 300)))


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, ["trusted-examples"]),
        ({"trusted-examples": 0, "trusted-steps": -1}, ["trusted-examples", "trusted-steps"]),
        ({"trusted-path": "missing.npz", "beta": 1}, ["trusted-path", "beta"]),
    ],
)
def test_bad_settings_are_reported_together(options, keys):
    with pytest.raises(SettingsError) as caught:
        build_strategy(config(strategy={"name": "fltrust", **options}), TASK)
    assert [problem.split(":")[0] for problem in caught.value.problems] == [f"strategy.{key}" for key in keys]


def test_the_server_takes_as_many_steps_as_a_client():
    settings = config(federation={"clients": 4}, training={"epochs": 3, "batch-size": 20})
    assert TrustedTrainer(settings, TASK, trusted_examples=10).steps == 3 * 3


def test_the_update_is_the_one_that_a_client_would_make():
    training = {"epochs": 4, "batch-size": 20, "decay": 0.5, "decay-every": 2}
    settings = config(federation={"clients": 10}, training=training)
    trainer, network = (
        TrustedTrainer(settings, TASK, trusted_examples=20),
        initial_model(settings, TASK.schema),
    )
    model = arrays_of(network)
    train(network, trainer.examples.inputs, trainer.examples.labels, settings.training, 3, stream(0, "test"))
    for name, update in trainer(3, model).items():
        assert update.any()
        np.testing.assert_allclose(update, arrays_of(network)[name] - model[name], atol=1e-6)


def test_the_update_depends_on_neither_earlier_rounds_nor_other_threads(monkeypatch):
    def with_dropout(config, schema):
        return torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(5, 3))

    monkeypatch.setattr("fedcouple.tasks.models.build_model", with_dropout)
    model = arrays_of(initial_model(config(), TASK.schema))
    trainers = [TrustedTrainer(config(), TASK, trusted_examples=25, trusted_steps=30) for _ in range(4)]
    trainers[0](1, model)
    expected = trainers[0](2, model)
    with ThreadPoolExecutor(4) as pool:
        for update in pool.map(lambda trainer: trainer(2, model), trainers):
            assert_same_model(update, expected)


@pytest.mark.parametrize("behind_filter", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_every_rule_in_the_catalogue_plays_a_round(name, behind_filter):
    strategy = {"name": "coupling-filter", "aggregator": name} if behind_filter else {"name": name}
    needs = {
        "fltrust": {"trusted-examples": 100},
        "dp-fedavg": {"noise-multiplier": 0.5, "clipping-norm": 0.1},
    }
    settings = config(strategy=strategy | needs.get(name, {}))
    model = arrays_of(initial_model(settings, TASK.schema))
    next_model, _ = play_round(build_strategy(settings, TASK, seed=0), model)
    assert (next_model["0.weight"] != model["0.weight"]).any()


def test_checking_the_settings_does_not_load_torch():
    script = """
import sys
from fedcouple.server.checks import checked_config
checked_config("digits", ["strategy.name=fltrust", "strategy.trusted-examples=100"])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_filters_losses_are_the_cross_entropy_on_the_trusted_set():
    config = checked_config("digits", ["strategy.trusted-examples=50"])
    task = shared_task(config.data)
    losses = build_strategy(config, task).pipeline.screen.validate
    model = arrays_of(initial_model(config, task.schema))
    examples = trusted_set(config, task, 50, None)
    inner, inner_bias, outer, outer_bias = model.values()
    inputs = task.schema.features(examples.inputs).reshape(50, -1)
    logits = np.maximum(inputs @ inner.T + inner_bias, 0) @ outer.T + outer_bias
    np.testing.assert_allclose(
        losses(model), -log_softmax(logits, axis=1)[range(50), examples.labels], rtol=1e-5
    )
