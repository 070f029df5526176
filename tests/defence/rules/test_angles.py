"""The rules that judge updates by their directions."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform

from fedcouple.defence.layout import Layout
from fedcouple.defence.rules.flame import FlameRule, majority_cluster
from fedcouple.defence.rules.fltrust import FLTrustRule
from fedcouple.defence.rules.foolsgold import HISTORY_WIDTH, FoolsGoldRule
from fedcouple.defence.rules.geometry import statistics_of
from fedcouple.defence.rules.lfighter import LFighterRule
from fedcouple.defence.rules.smaller_cluster import SmallerClusterRule
from fedcouple.errors import FedcoupleError
from tests.support import apply_rule, generators, nudged, small_model, updates_from_rows, updates_of


def at(degrees, length=1.0):
    return [length * math.cos(math.radians(degrees)), length * math.sin(math.radians(degrees))]


def head_updates(matrices, clients=None):
    matrices = np.asarray(matrices, np.float32)
    return updates_of({"out.weight": 0 * matrices[0]}, [{"out.weight": m} for m in matrices], clients)


def shares_from(rule, updates):
    return apply_rule(rule, updates)[0].coefficients


def test_foolsgold_by_hand():
    # Two sybils have v = 1. The third has cosine 0.6 with them, pardoned to 0.36, and the fourth none.
    updates = head_updates([[[1, 0, 0]], [[2, 0, 0]], [[0.6, 0.8, 0]], [[0, 0, 1]]])
    third = 0.5 * (math.log(0.64 / 0.36) + 0.5)
    expected = np.array([0, 0, third, 1])
    assert shares_from(FoolsGoldRule(confidence=0.5), updates) == pytest.approx(expected / expected.sum())


def test_foolsgold_remembers_each_client_by_name():
    rule = FoolsGoldRule()
    apply_rule(rule, head_updates([[[100, 0, 0]], [[100, 0, 0]]], ["b", "c"]))
    unrelated = head_updates([[[0, 1, 0]], [[0, 0, 1]], [[0, 0, -1]]], ["a", "b", "c"])
    assert shares_from(rule, unrelated).tolist() == [1, 0, 0]
    assert shares_from(FoolsGoldRule(), unrelated).all()


def test_foolsgold_keeps_a_sketch_of_a_large_layer():
    matrices = np.random.default_rng(0).normal(size=(4, 3, HISTORY_WIDTH))
    matrices[1] = matrices[0] + 0.1 * matrices[1]
    rule = FoolsGoldRule()
    assert shares_from(rule, head_updates(matrices)).tolist() == [0, 0, 0.5, 0.5]
    assert {len(history) for _, history in rule.state()["histories"]} == {HISTORY_WIDTH}


def test_fltrust_by_hand(storage):
    # The trust scores are 1, 0.6, 0 and 0, and each update is given the length 2.
    rule = FLTrustRule(server_update=lambda number, model: {"values": np.array([2.0, 0])})
    aggregate, step = apply_rule(rule, updates_from_rows([[100, 0], [3, 4], [-1, 1], [0, 0]]))
    assert step == pytest.approx((np.array([2, 0]) + 0.6 * np.array([1.2, 1.6])) / 1.6)
    assert aggregate.coefficients == pytest.approx([0.02 / 1.6, 0.24 / 1.6, 0, 0])


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_fltrust_keeps_the_model_without_a_usable_update_of_its_own(value):
    rule = FLTrustRule(server_update=lambda number, model: {"values": np.full(2, value)})
    aggregate, _ = apply_rule(rule, updates_from_rows(np.eye(2)))
    assert not aggregate.coefficients.any()
    assert "server's own update" in aggregate.reason


def test_flame_by_hand(storage):
    # The first three are the majority. The median length is 3, so the third is halved.
    rows = [at(0, 1), at(2, 2), at(4, 6), at(90, 3), at(180, 50)]
    aggregate, step = apply_rule(FlameRule(noise_factor=0), updates_from_rows(rows))
    assert aggregate.coefficients * 3 == pytest.approx([1, 1, 0.5, 0, 0])
    assert step == pytest.approx(np.mean([at(0, 1), at(2, 2), at(4, 3)], axis=0), rel=1e-5)


@given(generators, st.sampled_from(["models", "updates"]), st.sampled_from([1, 1e-3]))
def test_flame_clusters_true_cosine_distances(storage, rng, compare, size):
    base = rng.normal(size=5000).astype(np.float32)
    models = (base + size * rng.uniform(1, 3, (9, 1)) * rng.normal(size=(9, 5000))).astype(np.float32)
    points = models.astype(float) - (compare == "updates") * base
    updates = updates_of({"values": base}, [{"values": model} for model in models])
    admitted = shares_from(FlameRule(compare=compare), updates) > 0
    assert admitted.tolist() == majority_cluster(squareform(pdist(points, "cosine"))).tolist()
    assert admitted.sum() >= 5


def test_flame_noise_follows_the_median_norm():
    row = np.full(40_000, 0.01)
    _, step = apply_rule(FlameRule(), updates_from_rows([row, row, row, 100 * row, -row / 2]))
    assert np.std(step) == pytest.approx(0.001 * np.linalg.norm(row), rel=0.02)


@pytest.mark.parametrize("name", ["flame", "fltrust"])
def test_running_statistics_neither_sway_a_rule_nor_leave_their_range(storage, name):
    base, rng = small_model(), np.random.default_rng(0)
    models = [nudged(base, rng) for _ in range(7)]
    own = {key: 100 * (models[0][key] - base[key]) for key in base}
    rule = FlameRule(noise_factor=10) if name == "flame" else FLTrustRule(server_update=lambda *_: own)
    before = shares_from(rule, updates_of(base, models))
    for model in models:
        model["norm.running_var"] = rng.uniform(0.01, 0.02, 8).astype(np.float32)
        model["norm.running_mean"] = rng.normal(0, 50, 8).astype(np.float32)
    updates = updates_of(base, models)
    aggregate, step = apply_rule(rule, updates)
    variance = base["norm.running_var"] + step[updates.layout.spans["norm.running_var"]]
    assert aggregate.coefficients == pytest.approx(before)
    assert ((variance > 0.01) & (variance < 0.02)).all()


def test_running_statistics_are_found_in_numbered_arrays_too():
    model = small_model()
    assert statistics_of(Layout(model)) == ["norm.running_mean", "norm.running_var"]
    assert statistics_of(Layout({str(i): array for i, array in enumerate(model.values())})) == ["4", "5"]


def test_lfighter_by_hand():
    # Classes 0 and 2 move most. The three at 0°, 1° and 2° score 5°; the two at 150° and 190° score 80°.
    moves = [at(degrees) for degrees in (0, 1, 2, 150, 190)]
    updates = head_updates([[[x], [0.01], [y], [0]] for x, y in moves])
    aggregate, _ = apply_rule(LFighterRule(), updates, weights=[1, 1, 1, 1, 3])
    assert aggregate.coefficients.tolist() == [0, 0, 0, 0.25, 0.75]
    assert "classes 0 and 2" in aggregate.reason


def test_lfighter_drops_the_smaller_of_two_equally_dense_clusters():
    updates = head_updates([np.transpose([at(degrees)]) for degrees in (0, 0, 10, 170, 180)])
    assert (shares_from(LFighterRule(), updates) > 0).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("source", [1, None])
def test_smaller_cluster_drops_the_minority_of_its_window(source):
    rng, rule = np.random.default_rng(0), SmallerClusterRule(source=source)
    for poisoned in (1, 4):  # the majority of the second round, but not of both
        matrices = rng.normal(size=(6, 3, 20))
        matrices[:poisoned, 1] += 10
        assert (shares_from(rule, head_updates(matrices)) == 0).tolist() == [i < poisoned for i in range(6)]


@pytest.mark.parametrize("rule", [FoolsGoldRule, LFighterRule, SmallerClusterRule])
def test_a_rule_that_needs_an_output_layer_says_so(rule):
    with pytest.raises(FedcoupleError, match="needs an output layer"):
        apply_rule(rule(), updates_from_rows(np.eye(4)))
