"""Binary, multi-label and regression tasks from files to the report, scored against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn import metrics

from fedcouple.cli import progress
from fedcouple.client.attacks import build_attack
from fedcouple.config import Data
from fedcouple.errors import SettingsError
from fedcouple.runs.folder import RunFolder
from fedcouple.server.catalogue import build_strategy
from fedcouple.server.checks import checked
from fedcouple.server.jobs import prepare
from fedcouple.tasks.loading import load_site, shared_task
from tests.in_process import run_all

CODE = """
import torch
from torch import nn

def embedding(shape, outputs):
    return nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(8 * shape[0], outputs))

def small_vocabulary(shape, outputs):
    return nn.Sequential(nn.EmbeddingBag(49, outputs))

def flat(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 1), nn.Flatten(0))

def upper_decile(outputs, targets):
    return torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))

def covered(outputs, labels):
    return {"covered <b>": (labels <= outputs).mean(), "undefined": float("nan")}

def detached(outputs, targets):
    return outputs.detach().mean()
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 800))
    price = (300_000 + 50_000 * a + 10_000 * noise).round(2)
    table = pd.DataFrame({"a": a, "b": b, "price": price, "tall": a > 0, "wide": (b > 0.5).astype(int)})
    table.astype({"price": object}).assign(price=[*price[:-1], "unknown"]).to_csv(
        folder / "t.csv", index=False
    )
    np.savez(folder / "price.npz", x=np.c_[a, b], y=price)
    np.savez(folder / "tags.npz", x=np.c_[a, b], y=np.c_[a > 0, b > 0.5], classes=["tall", "wide"])
    np.savez(folder / "swapped.npz", x=np.c_[a, b], y=np.c_[b > 0.5, a > 0], classes=["wide", "tall"])
    tokens = rng.integers(50, size=(800, 3))
    np.savez(folder / "tokens.npz", x=tokens, y=tokens[:, 0] % 2)
    (folder / "kinds_code.py").write_text(CODE)
    return folder


def settings(files, data, task="multi-class", **more):
    flat = {"data.path": str(files / data), "data.task": task, "federation.rounds": 6}
    flat |= {"federation.clients": 5, "federation.per-round": 5, "training.learning-rate": 0.05}
    for key, value in more.items():
        own = isinstance(value, str) and value.startswith(":")
        flat[key.replace("_", ".", 1).replace("_", "-")] = f"{files}/kinds_code.py{value}" if own else value
    return checked(flat)


def finished(config, out):
    """The last line, the default model's outputs on the test set, and the task."""
    run_all([prepare(config, out)])
    task, weights = shared_task(config.data), load_file(out / "model.safetensors")
    outputs = None
    if config.model.name == "default":
        hidden = np.maximum(
            task.schema.features(task.test.inputs) @ weights["0.weight"].T + weights["0.bias"], 0
        )
        outputs = hidden @ weights["2.weight"].T + weights["2.bias"]
    return RunFolder(out).rounds()[-1], outputs, task


def test_a_binary_task_has_one_logit(files, tmp_path):
    config = settings(files, "t.csv", "binary", data_label="tall", data_ignore=["price"])
    line, outputs, task = finished(config, tmp_path)
    labels, chances = task.test.labels, 1 / (1 + np.exp(-outputs.ravel()))
    assert line["accuracy"] == pytest.approx(metrics.accuracy_score(labels, chances > 0.5))
    expected = {"auc": metrics.roc_auc_score(labels, chances), "loss": metrics.log_loss(labels, chances)}
    assert line["metrics"] == pytest.approx(expected, rel=1e-4)
    assert line["accuracy"] > 0.95


def test_a_multi_label_table(files, tmp_path):
    more = {"data_label": ["tall", "wide"], "data_ignore": ["price"], "data_partition": "dirichlet"}
    line, outputs, task = finished(settings(files, "t.csv", "multi-label", **more), tmp_path)
    labels, named = task.test.labels, outputs > 0
    assert (labels == (task.test.inputs > (0, 0.5))).all()
    assert line["accuracy"] == pytest.approx(metrics.accuracy_score(labels, named))
    assert line["recall"] == pytest.approx(metrics.recall_score(labels, named, average=None), abs=1e-5)
    assert line["f1"] == pytest.approx(metrics.f1_score(labels, named, average=None), abs=1e-5)
    assert line["metrics"]["micro-f1"] > 0.85


def test_a_site_may_order_its_labels_differently(files):
    schema = shared_task(settings(files, "tags.npz", "multi-label").data).schema
    own, swapped = (load_site(Data(path=str(files / name)), schema) for name in ("tags.npz", "swapped.npz"))
    assert (own.labels == swapped.labels).all()


def test_a_regression_is_scored_in_its_own_units(files, tmp_path):
    line, outputs, task = finished(settings(files, "t.csv", "regression", data_label="price"), tmp_path)
    assert len(task.train) + len(task.test) == 799
    predictions = outputs * task.train.labels.std() + task.train.labels.mean()
    assert line["metrics"]["rmse"] == pytest.approx(
        np.sqrt(np.mean((predictions - task.test.labels) ** 2)), 1e-4
    )
    assert line["metrics"]["rmse"] < 12_000  # the noise is 10,000
    assert line["accuracy"] is None


def test_an_own_loss_and_own_metrics_reach_the_terminal_and_the_report(files, tmp_path):
    own = {"model_name": ":flat", "model_loss": ":upper_decile", "model_metrics": ":covered"}
    config = settings(files, "price.npz", "regression", federation_rounds=12, **own)
    covered = finished(config, tmp_path)[0]["metrics"]["covered <b>"]
    assert 0.8 < covered < 0.97  # squared errors would give a half
    with progress.console.capture() as printed:
        progress.print_outcome(tmp_path)
    assert f"covered <b> {covered:.4f}, undefined –" in printed.get()
    page = (tmp_path / "report.html").read_text()
    assert "<h2>rmse</h2>" in page
    assert "<h2>covered &lt;b&gt;</h2>" in page
    assert "Confusion matrix after" not in page
    assert "<h2>Class pull" not in page


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ({}, np.square),
        ({"model_loss": "torch.nn:L1Loss"}, lambda error: [np.abs(error).mean()]),
        ({"model_loss": ":upper_decile"}, lambda error: np.maximum(0.9 * error, -0.1 * error)),
    ],
)
def test_trusted_examples_are_scored_by_the_training_loss(files, loss, expected):
    config = settings(
        files, "price.npz", "regression", model_name=":flat", strategy_trusted_examples=20, **loss
    )
    task = shared_task(config.data)
    validate = build_strategy(config, task).pipeline.screen.validate
    errors = (validate.examples.labels.ravel() - task.train.labels.mean()) / task.train.labels.std() - 0.5
    constant = {"0.weight": np.zeros((1, 2), np.float32), "0.bias": np.float32([0.5])}
    assert validate(constant) == pytest.approx(expected(errors), abs=1e-5)


def test_a_label_flip_suits_the_task(files):
    def before_and_after(data, task):
        config = settings(files, data, task)
        found = shared_task(config.data)
        flipped = build_attack(config, found.schema).poison_data(found.train, np.random.default_rng(0))
        return np.asarray(found.train.labels), flipped.labels

    tags, flipped = before_and_after("tags.npz", "multi-label")
    assert not flipped[:, 0].any()
    assert (flipped[:, 1] == tags.any(axis=1)).all()
    prices, flipped = before_and_after("price.npz", "regression")
    assert (prices + flipped) / 2 == pytest.approx(prices.mean())


def test_token_ids_reach_the_model_as_they_are(files, tmp_path):
    adam = {"training_optimizer": "adam", "training_schedule": "cosine", "sites_all.epochs": 2}
    config = settings(files, "tokens.npz", data_inputs="integers", model_name=":embedding", **adam)
    assert finished(config, tmp_path)[0]["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("data", "more", "expected"),
    [
        ("price.npz", {}, 'set data.task = "regression"'),
        ("tags.npz", {}, 'data.task to "multi-label"'),
        ("price.npz", {"task": "multi-label"}, "row 0: a label is not 0 or 1"),
        ("price.npz", {"task": "regression", "data_inputs": "integers"}, "but they are float64"),
        (
            "price.npz",
            {"task": "regression", "attack_name": "backdoor", "attack_malicious": 0.2},
            "one class",
        ),
        ("t.csv", {"data_label": ["tall", "wide"]}, "several columns"),
        ("tokens.npz", {"model_name": ":embedding"}, 'set data.inputs = "integers"'),
        ("tokens.npz", {"data_inputs": "integers"}, "set model.name"),
        ("tokens.npz", {"data_inputs": "integers", "model_name": ":small_vocabulary"}, "training examples"),
        ("tokens.npz", {"model_name": ":flat"}, 'set data.task = "binary"'),
        ("tokens.npz", {"model_loss": ":detached"}, "model.loss: .* no gradient"),
        ("tokens.npz", {"model_metrics": ":covered"}, "model.metrics: calling"),
        ("tokens.npz", {"training_optimizer": "lion"}, "not one of sgd, adam, adamw"),
        ("tokens.npz", {"training_optimizer": "torch.optim:LBFGS"}, "cannot take a step"),
    ],
)
def test_what_cannot_train_is_refused_with_the_settings(files, data, more, expected):
    with pytest.raises(SettingsError, match=expected):
        settings(files, data, **more)
