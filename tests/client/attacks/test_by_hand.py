"""Each attack's rule, on a case small enough to work out on paper."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from scipy.spatial.distance import cdist

from fedcouple.client.attacks import BUILT_IN, build_attack
from fedcouple.client.attacks.backdoors import critical_layers, least_moved
from fedcouple.client.attacks.disguises import blind_head, cancelling_noise, honest_head, split
from fedcouple.client.attacks.optimised_trigger import descend
from fedcouple.client.attacks.untargeted import chosen_by_krum, paper_z, past_the_extremes
from fedcouple.config import Config
from fedcouple.defence.head import Head
from fedcouple.scenario.attacks import ATTACKS
from fedcouple.scenario.trigger import stamped
from fedcouple.tasks.task import Schema
from tests.support import generators

HONEST = np.array([[2.0, 1], [4, -1], [2, -1], [4, 1]])  # μ = (3, 0) and σ = (1, 1)
HEAD = Head("out.weight", "out.bias", 2, 3, transposed=False)


def attack(name, coalition=None, **options):
    config = Config.model_validate({"attack": {"name": name, **options}})
    built = build_attack(config, Schema(("a", "b"), (2,)))
    built.coalition = SimpleNamespace(**coalition or {})
    return built


def test_the_server_and_the_clients_know_the_same_attacks():
    assert {name: kind.options_type for name, kind in BUILT_IN.items()} == ATTACKS


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("alie", {"z": 1.5}, [1.5, -1.5]),
        ("ipm", {}, [-6, 0]),
        # The diagonal is √8. From (4, ±1) that reaches to x = 4 − √7.
        ("min-max", {}, [4 - 7**0.5, 0]),
        ("min-max", {"direction": "deviation"}, [2, -1]),
        # A corner's sum is 4 + 4 + 8. At a distance γ from μ the sum is 4γ² + 8.
        ("min-sum", {}, [3 - 2**0.5, 0]),
    ],
)
def test_vectors_from_honest_updates(name, options, expected):
    assert attack(name, **options).vector(HONEST, 10, 2) == pytest.approx(expected)


def test_alie_has_the_papers_z():
    # With 24 attackers among 50 it needs 2 of the 26 others, and Φ(1.43) = 24/26.
    assert paper_z(50, 24) == pytest.approx(1.43, abs=0.005)
    assert np.isfinite([paper_z(seats, f) for seats in range(1, 12) for f in range(1, seats + 1)]).all()


@pytest.mark.parametrize("direction", ["mean", "sign", "deviation"])
@given(rng=generators)
def test_min_max_and_min_sum_lie_on_their_limits(direction, rng):
    honest = rng.normal(1, size=(6, 20))
    among = cdist(honest, honest, "sqeuclidean")
    for name, reduce in (("min-max", np.max), ("min-sum", np.sum)):
        sent = attack(name, direction=direction).vector(honest, 10, 2)
        assert reduce(cdist([sent], honest, "sqeuclidean")) == pytest.approx(reduce(among, axis=1).max())


def test_fang_against_the_trimmed_mean_draws_between_the_extreme_and_twice_or_half_of_it():
    honest = np.array([[2.0, -2, -6, -9], [8, 8, -4, 2]])
    assert past_the_extremes(honest, np.zeros(4)).tolist() == [2, -2, -4, 2]
    assert past_the_extremes(honest, np.ones(4)).tolist() == [1, -4, -2, 4]


def test_fang_against_krum_halves_until_it_is_chosen():
    # With K = 4, Krum sums over two neighbours. The best honest score is 0.6² + 0.6² = 0.72, at 0.6.
    # At λ = 1/2 the attacker's is 0.5² + 1.1², but then 0 scores 0.5² + 0.6², so no λ wins.
    honest = np.array([[0.0], [0.6], [1.2]])
    assert chosen_by_krum(honest, 4, 1) == pytest.approx([0], abs=1e-5)
    # With a copy beside it the attacker scores λ², and 0 scores 2λ², against 0.72: it wins from λ = 1/2.
    assert chosen_by_krum(honest, 5, 2) == pytest.approx([-0.5])


def test_constrain_and_scale_weighs_the_distance_and_shares_the_boost():
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[4.0, 5]])
    known = {"model": {"weight": np.ones((1, 2), np.float32)}, "seated": [1, 2, 3, 4]}
    built = attack("constrain-and-scale", known)
    assert built.poison_loss(layer, torch.tensor(2.0)).item() == pytest.approx(0.7 * 2 + 0.3 * 5)
    assert built.poison_update({"weight": np.ones(1)}, None)["weight"] == 10 / 4


def test_neurotoxin_spares_the_values_that_move_most_in_any_layer():
    masks = least_moved({"a": np.array([[0.1, -5]]), "b": np.array([0.3, 4, -0.2])}, 0.6)
    assert (masks["a"].tolist(), masks["b"].tolist()) == ([[True, False]], [True, False, True])


def test_the_pieces_of_a_distributed_trigger_are_its_rows():
    blank, members = np.zeros((1, 1, 28, 28), np.uint8), [3, 5, 8, 13, 21]
    pieces = [attack("dba", {"members": members, "index": index}).stamp(blank) for index in members]
    assert [np.flatnonzero(piece.any(axis=3)).tolist() for piece in pieces] == [[24], [25], [26], [27], [24]]
    np.testing.assert_array_equal(sum(pieces[:4]), stamped(blank))
    np.testing.assert_array_equal(attack("dba", {"members": [3], "index": 3}).stamp(blank), stamped(blank))


def test_layer_wise_takes_the_fewest_of_the_layers_that_matter_most():
    worth = {"a": 0.05, "b": 0.6, "c": 0.1, "d": 0.25}
    assert critical_layers([*worth], lambda layers: sum(map(worth.get, layers)), 0.8) == ["b", "d"]


def test_a_trigger_takes_equal_steps_within_its_range():
    found = descend(torch.tensor([0.5, 0.5, 0.9]), lambda p: p @ torch.tensor([100, -0.01, -1]), 2, 0.125)
    assert found.tolist() == [0.25, 0.75, 1]
    assert stamped(np.zeros((1, 48), np.float32), found.numpy())[0, -4:].tolist() == [0, 4, 12, 16]


def updates(body, weight, bias):
    return {
        "body": np.array(body, float),
        "out.weight": np.array(weight, float),
        "out.bias": np.array(bias, float),
    }


def test_an_honest_head_goes_with_a_bounded_body():
    honest, poisoned = updates([2, 0], np.ones((2, 3)), [1, 1]), updates([6, 8], np.zeros((2, 3)), [0, 0])
    np.testing.assert_equal(honest_head(honest, poisoned, HEAD, 2.5), honest | {"body": [3, 4]})


@pytest.mark.parametrize(("bound", "kept"), [(10, 1), (2.5, 0.5)])
def test_a_blind_head_keeps_only_what_no_class_row_sees(bound, kept):
    model = {"out.weight": np.array([[1.0, 0, 0], [1, 1, 0]])}
    honest, poisoned = updates([1], np.zeros((2, 3)), [0, 0]), updates([4], [[5, 6, 4], [7, 8, 0]], [9, 9])
    expected = updates([1 + 3 * kept], [[0, 0, 4 * kept], [0, 0, 0]], [0, 0])
    for name, values in blind_head(honest, poisoned, HEAD, bound, model).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-12)


def test_decoupled_attackers_add_up_to_the_same_poison():
    poison = np.arange(1.0, 1001)
    parts = np.array([split(poison, rank, 4, np.random.default_rng(0)) for rank in range(4)])
    np.testing.assert_array_equal(parts.mean(axis=0), poison)
    assert np.count_nonzero(parts @ parts.T) == 4
    noise = np.array([cancelling_noise(poison, rank, 4, np.random.default_rng(0)) for rank in range(4)])
    assert (noise / poison).sum(axis=0) == pytest.approx(0, abs=1e-5)
    assert (noise / poison).std() == pytest.approx(0.75**0.5, rel=0.05)
