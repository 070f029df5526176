import csv
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from fedcouple.cli.main import app
from fedcouple.errors import FedcoupleError
from fedcouple.strategies import CouplingFilter
from fedcouple.studies.wild.federation import ODDITIES, Federation, Kind
from fedcouple.studies.wild.networks import Adapted, Perceptron, Recipe, Tied
from fedcouple.studies.wild.play import play
from fedcouple.studies.wild.study import load_images, score
from fedcouple.studies.wild.summary import share

FILTER = ["coupling-filter"]
PLAIN = Kind("digits", "sgd", "constant", skew=1.0, clients=10, seats=10, oddity="none", start=21)


def digits(name):
    return load_images("digits")


def networks():
    rng, widths = np.random.default_rng(0), [5, 4, 4, 5]
    yield from (Perceptron(widths, loss) for loss in ("softmax", "sigmoid", "squared"))
    yield Adapted(widths, "softmax", Perceptron(widths, "softmax").initial(rng))
    yield Tied(widths, "softmax")


@pytest.mark.parametrize("network", list(networks()), ids=lambda n: f"{type(n).__name__} {n.loss}")
def test_gradients_match_finite_differences(network):
    rng = np.random.default_rng(1)
    model = {name: rng.normal(size=a.shape) for name, a in network.initial(rng).items()}
    inputs, targets = rng.normal(size=(7, 5)), np.eye(5)[rng.integers(5, size=7)]
    way = {name: 1e-6 * rng.normal(size=a.shape) for name, a in model.items()}
    ahead, behind = (
        network.losses({name: model[name] + sign * way[name] for name in model}, inputs, targets).mean()
        for sign in (1, -1)
    )
    slope = network.gradient(model, inputs, targets) @ np.concatenate(list(way.values()), axis=None)
    assert slope == pytest.approx((ahead - behind) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("momentum", torch.optim.SGD, {"momentum": 0.9}),
        ("adam", torch.optim.Adam, {}),
        ("rmsprop", torch.optim.RMSprop, {"alpha": 0.9}),
    ],
)
def test_optimisers_match_torchs(name, kind, options):
    rng, network = np.random.default_rng(0), Perceptron([6, 3], "softmax")
    model, inputs, labels = network.initial(rng), rng.normal(size=(8, 6)).astype("f"), rng.integers(3, size=8)
    trained = network.train(model, inputs, np.eye(3, dtype="f")[labels], Recipe(name, 0.05, 8, epochs=4), rng)
    weight, bias = (torch.tensor(array, requires_grad=True) for array in model.values())
    optimiser = kind([weight, bias], lr=0.05, **options)
    for _ in range(4):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(
            torch.tensor(inputs) @ weight.T + bias, torch.tensor(labels)
        ).backward()
        optimiser.step()
    np.testing.assert_allclose(trained["layers.0.weight"], weight.detach(), atol=1e-5)


def test_the_servers_examples_are_nobodys_and_not_the_tests():
    federation = Federation(0, PLAIN, digits)
    everything = np.concatenate([federation.trusted, federation.test, *federation._rows])
    assert len(set(everything)) == len(everything)
    assert np.bincount(federation.problem.groups[federation.trusted]).tolist() == [10] * 10


def test_wilsons_interval():
    assert str(share([True] * 2 + [False] * 18)) == "10.0% (2.8% to 30.1%)"


def test_the_filter_harms_no_odd_federation_and_stops_most_of_the_attack():
    optimisers = ["sgd", "momentum", "adam"] * 5
    rows = [
        row
        for seed, oddity in enumerate(ODDITIES)
        for row in score(seed, FILTER, digits, replace(PLAIN, oddity=oddity, optimizer=optimisers[seed]))
    ]
    assert not any(row["accused_when_clean"] or row["banned_under_attack"] for row in rows)
    assert np.mean([row["kept_out"] for row in rows]) < 0.01  # a sixth of these change their data midway
    assert sum(row["accuracy_lost"] > 0.01 for row in rows) <= 1
    assert np.median([row["coupled"] for row in rows]) <= 0.05
    harmful = [row for row in rows if row["undefended"] > 0.1]
    assert len(harmful) >= 5
    assert np.mean([row["recall_lost"] for row in harmful]) < 0.1


@pytest.mark.parametrize("problem", ["binary", "multilabel", "regression", "adapters"])
def test_other_problems_are_left_alone_and_protected(problem):
    (row,) = score(3, FILTER, digits, replace(PLAIN, problem=problem, optimizer="momentum", skew=None))
    assert row["accused_when_clean"] == 0
    assert row["kept_out"] < 0.01
    assert row["recall_lost"] < max(row["undefended"] / 2, 0.03)


def test_sites_that_differ_stay_in_when_a_lower_rate_turns_their_updates():
    played = play(Federation(1157, Kind.draw(1157), digits), CouplingFilter(seed=0), "clean")
    assert played.kept_out < 0.01


def test_a_group_is_not_banned_on_what_it_shows_only_while_kept_out():
    played = play(Federation(10174, Kind.draw(10174), digits), CouplingFilter(seed=0), "attacked")
    assert played.kept_out > 0
    assert played.honest_banned == 0


@pytest.mark.parametrize("seed", [267, 219, 9087])  # a new class under weight decay; as the rate falls, twice
def test_sites_that_join_late_stay_in(seed):
    played = play(Federation(seed, Kind.draw(seed), digits), CouplingFilter(seed=0), "clean", audited=True)
    assert played.kept_out == played.honest_banned == played.honest_accused == 0


def test_sites_that_are_rich_in_a_class_stay_in_while_the_model_learns_it():
    kind = replace(PLAIN, problem="blobs", optimizer="momentum", skew=0.2, clients=60)
    assert play(Federation(3, kind, digits), CouplingFilter(seed=0), "clean").kept_out == 0


@pytest.fixture
def images():
    return partial(load_images, fashion_mnist=os.environ["FEDCOUPLE_FASHION_MNIST"])


@pytest.mark.fashion
@pytest.mark.skipif("FEDCOUPLE_FASHION_MNIST" not in os.environ, reason="needs Fashion-MNIST")
@pytest.mark.parametrize("seed", [400, 407, 593, 11083, 11186])  # a giant, then pairs with other inputs
def test_honest_sites_that_change_together_are_not_accused(seed, images):
    played = play(Federation(seed, Kind.draw(seed), images), CouplingFilter(seed=0), "clean", audited=True)
    assert played.honest_banned == played.honest_accused == 0


@pytest.mark.fashion
@pytest.mark.skipif("FEDCOUPLE_FASHION_MNIST" not in os.environ, reason="needs Fashion-MNIST")
def test_a_site_whose_data_drifted_is_not_banned_on_the_echo_of_a_banned_flip(images):
    federation, strategy = Federation(10169, Kind.draw(10169), images), CouplingFilter(seed=0)
    assert play(federation, strategy, "attacked").honest_banned == 0
    assert len(strategy.banned) == len(federation.attackers)


def test_a_language_model_is_left_alone():
    (row,) = score(3, FILTER, digits, replace(PLAIN, problem="language", optimizer="adam"))
    assert (row["accused_when_clean"], row["kept_out"]) == (0, 0)


def reproduce(out, *settings):
    overrides = [part for setting in settings for part in ("--set", setting)]
    data = ["--data", f"fashion-mnist={os.environ.get('FEDCOUPLE_FASHION_MNIST', 'missing')}"]
    return CliRunner().invoke(
        app, ["reproduce", "wild", "--out", out, *data, *overrides], catch_exceptions=False
    )


@pytest.mark.fashion
@pytest.mark.skipif("FEDCOUPLE_FASHION_MNIST" not in os.environ, reason="needs Fashion-MNIST")
def test_the_command_scores_a_users_strategy_and_plain_averaging_as_harmless(tmp_path):
    defences = 'defences=["flwr.serverapp.strategy:FedAvg", "median"]'
    reproduce(tmp_path, "first-seed=1", "federations=2", defences)
    with (tmp_path / "cells.csv").open(encoding="utf-8-sig") as file:
        plain = [row for row in csv.DictReader(file) if row["defence"].endswith("FedAvg")]
    assert [float(row["accuracy_lost"]) for row in plain] == pytest.approx([0, 0], abs=0.002)
    assert "| median |" in (tmp_path / "table.md").read_text("utf-8")
    assert (tmp_path / "harm-and-protection.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("federations=0", "federations"), ("seed=1", "first-seed"), ("defences=x", "median")],
)
def test_bad_settings_name_their_cause(tmp_path, setting, cause):
    with pytest.raises(FedcoupleError, match=cause):
        reproduce(tmp_path, setting)
