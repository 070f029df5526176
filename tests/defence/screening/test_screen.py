"""The filter on synthetic updates, whose truth is known by construction."""

import numpy as np
import pytest

from fedcouple.defence.screening.participation import Participation
from fedcouple.runs.storage import pack
from fedcouple.strategies import CouplingFilter, Outcome
from tests.support import play_round, reply_to, round_of, seat_of


def linear_model(classes, features=32):
    rng = np.random.default_rng(0)
    return {
        "out.weight": rng.normal(size=(classes, features)).astype("f"),
        "out.bias": np.zeros(classes, "f"),
    }


def answering(model, attack=None, attackers=(), start=9, size=lambda number: 0.01):
    def answer(instruction):
        number, seat = round_of(instruction), seat_of(instruction)
        rng = np.random.default_rng([number, seat])
        update = {name: size(number) * rng.normal(size=a.shape) for name, a in model.items()}
        update["out.weight"] += size(number) * model["out.weight"]  # training widens the margins
        if seat in attackers and number >= start:
            attack(update, model)
        return reply_to(instruction, {name: (model[name] + update[name]).astype("f") for name in model})

    return answer


def flip(source, target):
    def attack(update, model):
        drawn = 0.1 * model["out.weight"][source]
        update["out.weight"][[source, target]] += [-drawn, drawn]
        update["out.bias"][[source, target]] += [-0.2, 0.2]

    return attack


def negate(update, model):
    for values in update.values():
        values *= -1


def play(strategy, model, answer, rounds, nodes=12):
    verdicts = []
    for number in range(1, rounds + 1):
        play_round(strategy, model, answer, number, nodes)
        verdicts += strategy.verdicts
    return verdicts


@pytest.mark.parametrize("classes", [2, 3, 10, 62, 1000])
def test_flippers_are_named_and_banned_whatever_the_number_of_classes(classes):
    model, strategy = linear_model(classes), CouplingFilter()
    verdicts = play(strategy, model, answering(model, flip(classes - 1, 0), attackers=(0, 1, 2)), 14)
    assert sorted(strategy.banned) == ["101", "102", "103"]
    kept_out = [verdict for verdict in verdicts if verdict.outcome.kept_out]
    assert {verdict.flip for verdict in kept_out if verdict.client in strategy.banned} == {(classes - 1, 0)}
    assert sum(verdict.client not in strategy.banned for verdict in kept_out) <= 2


def test_a_majority_is_dropped_but_not_banned_and_the_reason_says_why():
    model, strategy = linear_model(10), CouplingFilter()
    play(strategy, model, answering(model, flip(1, 9), attackers=range(8)), 14)
    assert strategy.banned == {}
    assert [verdict.outcome.kept_out for verdict in strategy.verdicts] == [True] * 8 + [False] * 4
    assert "no ban" in strategy.verdicts[0].reason


def test_negated_updates_are_kept_out():
    model, strategy = linear_model(10), CouplingFilter()
    play(strategy, model, answering(model, negate, attackers=(0, 1)), 9)
    assert [verdict.outcome.kept_out for verdict in strategy.verdicts] == [True] * 2 + [False] * 10


@pytest.mark.parametrize("factor", [0.1, 10])
def test_a_new_learning_rate_is_no_attack(factor):
    model = linear_model(10)
    answer = answering(model, size=lambda number: 0.01 * (factor if number > 8 else 1))
    assert {verdict.outcome for verdict in play(CouplingFilter(), model, answer, 16)} == {Outcome.ACCEPTED}


def test_a_boosted_update_is_bounded_in_the_first_round():
    def boost(update, model):
        for values in update.values():
            values *= 1000

    model = linear_model(10)
    plain, _ = play_round(CouplingFilter(), model, answering(model))
    boosted, _ = play_round(CouplingFilter(), model, answering(model, boost, attackers=(0,), start=1))
    moved = [np.linalg.norm(result["out.weight"] - model["out.weight"]) for result in (plain, boosted)]
    assert moved[1] < 1.5 * moved[0]


def test_memory_does_not_grow_with_the_rounds():
    model, strategy, sizes = linear_model(1000), CouplingFilter(), []
    for number in range(1, 61):
        play_round(strategy, model, answering(model), number, nodes=6)
        sizes.append(len(pack(strategy.pipeline.screen.state())))
    assert sizes[59] < 1.05 * sizes[34] < 200_000


def test_the_cap_gives_an_ever_present_client_its_fair_share():
    participation = Participation()
    for number in range(20):
        factors = participation.factors(["always", f"once-{number}"], population=20)
    assert factors.tolist() == pytest.approx([2 / 20, 1])
