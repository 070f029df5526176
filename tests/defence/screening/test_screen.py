"""The filter on synthetic updates, whose truth is known by construction."""

from dataclasses import replace

import numpy as np
import pytest

from fedcouple.defence.screening.participation import Participation
from fedcouple.defence.screening.screen import Screen
from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import pack
from fedcouple.strategies import CouplingFilter, Outcome, Verdict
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
        for name in [name for name in model if model[name].ndim > 1]:
            update[name] += size(number) * model[name]  # training widens the margins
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


@pytest.mark.parametrize("classes", [2, 3, 10, 62, 300])
def test_flippers_are_named_and_banned_whatever_the_number_of_classes(classes):
    model, strategy = linear_model(classes), CouplingFilter(class_names=range(classes))
    verdicts = play(strategy, model, answering(model, flip(classes - 1, 0), attackers=(0, 1, 2)), 14)
    assert sorted(strategy.banned) == ["101", "102", "103"]
    kept_out = [verdict for verdict in verdicts if verdict.outcome.kept_out]
    assert {verdict.flip for verdict in kept_out if verdict.client in strategy.banned} == {(classes - 1, 0)}
    assert sum(verdict.client not in strategy.banned for verdict in kept_out) <= 2


@pytest.mark.parametrize(("sources", "banned"), [([1], 3), (range(9), 0)], ids=["one class", "all classes"])
def test_sites_that_always_differed_are_banned_only_if_one_class_pays_for_the_other(sources, banned):
    def favour(update, model):
        flip(1, 9)(update, model)
        update["out.bias"][[1, 9]] += [0.2, 0.2]
        update["out.bias"][sources] -= 0.4 / len(sources)

    model, strategy = linear_model(10), CouplingFilter()
    play(strategy, model, answering(model, favour, attackers=(0, 1, 2), start=1), 14)
    assert len(strategy.banned) == banned


def test_a_flip_shows_against_the_peers_where_own_pasts_are_out_of_date():
    """Ten clients come in round 1, while the model learns the balance of classes, and next in round 12."""
    model, strategy = linear_model(62), CouplingFilter(seed=0)
    strategy.coordinator.sampler = lambda number, clients, _: (
        sorted(clients)[:10] if number in (1, 12) else sorted(clients)[10 + number % 2 :: 2]
    )

    def answer(instruction):
        number, seat = round_of(instruction), seat_of(instruction)
        rng = np.random.default_rng([number, seat])
        update = {name: 0.01 * rng.normal(size=a.shape) for name, a in model.items()}
        if number == 1:
            update["out.bias"][[1, 9]] += [-0.04, 0.04]
        if number == 12 and seat < 5:
            drawn = 0.008 * model["out.weight"][1]
            update["out.weight"][[1, 9]] += [-drawn, drawn]
            update["out.bias"][[1, 9]] += [-0.04, 0.04]
        return reply_to(instruction, {name: (model[name] + update[name]).astype("f") for name in model})

    play(strategy, model, answer, 12, nodes=30)
    held = {verdict.client: verdict.flip for verdict in strategy.verdicts if verdict.outcome.kept_out}
    assert held == dict.fromkeys(["101", "102", "103", "104", "105"], (1, 9))
    assert strategy.banned == {}


@pytest.mark.parametrize("scale", [0, 1e-4, 0.05, 20, 1e4])
def test_attackers_who_hold_most_seats_cannot_frame_the_rest_by_feigning_a_new_rate(scale):
    model = linear_model(10)
    honest, scaled = answering(model), answering(model, size=lambda number: 0.01 * scale)

    def answer(instruction):
        return (scaled if seat_of(instruction) < 10 and round_of(instruction) == 12 else honest)(instruction)

    verdicts = play(CouplingFilter(seed=0), model, answer, 16)
    assert [verdict.factor for verdict in verdicts if verdict.client in ("111", "112")] == [1] * 32


SCHEDULES = {
    "fall": lambda number: 1 if number < 15 else 0.2,
    "rise": lambda number: 1 if number < 15 else 2.5,
    "warm-up": lambda number: min(number, 15) / 5,
    "restart": lambda number: 0.55 + 0.45 * np.cos(np.pi * (number % 15) / 15),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_new_learning_rate_raises_no_doubt_when_clients_meet_it_in_different_rounds(schedule):
    model = linear_model(10)

    def steady(instruction):
        number, seat = round_of(instruction), seat_of(instruction)
        own, noise = np.random.default_rng(seat), np.random.default_rng([number, seat])
        moves = {n: own.normal(size=a.shape) + 0.1 * noise.normal(size=a.shape) for n, a in model.items()}
        rate = 0.01 * SCHEDULES[schedule](number)
        return reply_to(instruction, {n: (model[n] + rate * moves[n]).astype("f") for n in model})

    verdicts = play(CouplingFilter(seed=0, fraction_train=0.25), model, steady, 25, nodes=40)
    assert [verdict.factor for verdict in verdicts] == [1] * 250


def test_a_majority_is_dropped_but_not_banned_and_that_is_said_once(caplog):
    model, strategy = linear_model(10), CouplingFilter()
    play(strategy, model, answering(model, flip(1, 9), attackers=range(8)), 14)
    assert strategy.banned == {}
    assert [verdict.outcome.kept_out for verdict in strategy.verdicts] == [True] * 8 + [False] * 4
    assert caplog.text.count("Half of all clients") == 1


def test_a_change_that_every_client_makes_is_accepted(caplog):
    model, strategy = linear_model(10), CouplingFilter()
    verdicts = play(strategy, model, answering(model, flip(1, 9), attackers=range(12)), 20)
    assert not any(verdict.outcome.kept_out for verdict in verdicts)
    assert caplog.text.count("Nearly all clients changed") == 1


def test_a_lone_flipper_is_kept_out_but_neither_banned_nor_accused(caplog, tmp_path):
    model, strategy = linear_model(10), CouplingFilter(run_folder=tmp_path)
    verdicts = play(strategy, model, answering(model, flip(1, 9), attackers=(0,)), 20)
    assert [v.client for v in verdicts if v.outcome.kept_out] == ["101"] * 12
    assert strategy.banned == {}
    assert caplog.text.count("could also produce") == 1
    found = audit(RunFolder(tmp_path))
    assert (found.attacked, found.clients, list(found.doubts)) == (None, [], ["101"])


def test_a_held_client_that_stops_is_let_back_in():
    model, strategy = linear_model(10), CouplingFilter()
    attacking, honest = answering(model, flip(1, 9), attackers=(0,)), answering(model)
    play(strategy, model, lambda message: (attacking if round_of(message) < 13 else honest)(message), 14)
    assert {verdict.outcome for verdict in strategy.verdicts} == {Outcome.ACCEPTED}


def test_sites_whose_data_changes_all_over_are_held_briefly_and_then_cleared():
    def other_inputs(update, model):
        for name, values in update.items():
            values += 0.08 * np.random.default_rng(len(name)).normal(size=values.shape)

    model, strategy = linear_model(10), CouplingFilter()
    verdicts = play(strategy, model, answering(model, other_inputs, attackers=(0, 1)), 26)
    assert 0 < sum(verdict.outcome.kept_out for verdict in verdicts) <= 4
    assert [(verdict.factor, verdict.score) for verdict in strategy.verdicts] == [(1, None)] * 12


def three_flippers(rounds=14, **options):
    model, strategy = linear_model(10), CouplingFilter(**options)
    play(strategy, model, answering(model, flip(1, 9), attackers=(0, 1, 2)), rounds)
    return strategy


def test_a_trusted_client_is_never_judged():
    strategy = three_flippers(trusted_clients=[101])
    assert sorted(strategy.banned) == ["102", "103"]
    assert strategy.verdicts[0] == Verdict("101", weight=pytest.approx(0.1))


def test_a_trusted_client_keeps_its_step_where_the_others_is_shortened():
    model, strategy = linear_model(10), CouplingFilter(trusted_clients=[112])
    play(strategy, model, answering(model, flip(1, 9), attackers=range(9)), rounds=12)
    *_, one, other, trusted = strategy.verdicts
    assert trusted.weight == pytest.approx(1 / 3)
    assert one.weight == other.weight < 0.3


def test_without_bans_the_updates_are_still_kept_out():
    strategy = three_flippers(bans=False)
    assert strategy.banned == {}
    assert [verdict.outcome for verdict in strategy.verdicts] == [Outcome.DROPPED] * 3 + [
        Outcome.ACCEPTED
    ] * 9


def test_watching_changes_nothing_and_says_what_it_would_do():
    strategy = three_flippers(watch_only=True)
    assert [verdict.weight for verdict in strategy.verdicts] == pytest.approx([1 / 12] * 12)
    assert strategy.verdicts[0].reason.startswith("would be dropped: pulls class 1 toward class 9")
    assert strategy.banned == {}


def test_a_tiny_false_alarm_rate_raises_no_alarm():
    assert [verdict.score for verdict in three_flippers(false_alarm_rate=1e-200).verdicts] == [None] * 12


@pytest.mark.parametrize(
    "options", [{"false_alarm_rate": 0}, {"trusted_clients": "client-1"}, {"validate": 3}, {"bans": "maybe"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CouplingFilter(**options)


def test_a_banned_client_that_comes_back_under_a_new_name_is_kept_out_at_once():
    model, strategy = linear_model(10), three_flippers()
    play_round(strategy, model, answering(model, flip(1, 9), attackers=(12,)), 15, nodes=14)
    returned, newcomer = strategy.verdicts[-2:]
    assert (returned.outcome, newcomer.outcome) == (Outcome.DROPPED, Outcome.DOWN_WEIGHTED)


@pytest.mark.parametrize(
    "shapes",
    [
        {"out.weight": (1, 32), "out.bias": (1,)},
        {"out.weight": (3, 32), "out.bias": (3,)},
        {"0": (4, 64), "1": (32, 4)},
        {"embed.weight": (40, 32), "out.weight": (40, 32), "out.bias": (40,)},
        {"embed.weight": (40, 32), "mixer.weight": (32, 32), "mixer.bias": (32,)},
        {"a.weight": (10, 32), "a.bias": (10,), "b.weight": (3, 32), "b.bias": (3,)},
        {"conv.weight": (4, 4, 3, 3)},
    ],
    ids=["one output", "regression", "adapter", "vocabulary", "inner layer", "two heads", "no head"],
)
def test_a_model_without_known_classes_is_protected_and_nobody_is_said_to_flip_them(shapes):
    rng = np.random.default_rng(0)
    model, strategy = {n: rng.normal(size=shape).astype("f") for n, shape in shapes.items()}, CouplingFilter()

    def contradict(update, model):
        for name, values in update.items():
            values[:2] -= 0.3 * model[name][:2]

    verdicts = play(strategy, model, answering(model, contradict, attackers=(0, 1, 2)), 16)
    last_of_each = {verdict.client: verdict.outcome.kept_out for verdict in verdicts}
    assert list(last_of_each.values()) == [True] * 3 + [False] * 9
    assert not any(verdict.flip or "class" in verdict.reason for verdict in verdicts)


def test_a_thousand_seats_of_noise_are_left_alone():
    model, strategy = linear_model(10, features=8), CouplingFilter()
    verdicts = play(strategy, model, answering(model), 6, nodes=1000)
    assert np.mean([verdict.outcome is not Outcome.ACCEPTED for verdict in verdicts]) < 0.002


def test_attackers_who_send_next_to_nothing_cannot_frame_the_rest():
    def shrink(update, model):
        for values in update.values():
            values *= 1e-5

    model = linear_model(10)
    verdicts = play(CouplingFilter(), model, answering(model, shrink, attackers=range(5)), 16)
    assert not any(verdict.outcome.kept_out for verdict in verdicts if int(verdict.client) > 105)


def test_negated_updates_are_kept_out():
    model, strategy = linear_model(10), CouplingFilter()
    play(strategy, model, answering(model, negate, attackers=(0, 1)), 9)
    assert [verdict.outcome.kept_out for verdict in strategy.verdicts] == [True] * 2 + [False] * 10


@pytest.mark.parametrize(("factor", "nodes"), [(0.1, 12), (10, 12), (0.1, 2)])
def test_a_new_learning_rate_is_no_attack(factor, nodes):
    model = linear_model(10)
    answer = answering(model, size=lambda number: 0.01 * (factor if number > 8 else 1))
    assert {v.outcome for v in play(CouplingFilter(), model, answer, 16, nodes)} == {Outcome.ACCEPTED}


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
    assert sizes[59] < 1.05 * sizes[39] < 350_000


def test_the_cap_sees_an_excess_that_only_the_longest_window_shows():
    participation = Participation()
    for number in range(30):
        clients = ["often" if number % 3 == 2 else f"first-{number}", f"second-{number}"]
        factors = participation.factors(clients, population=100)
    assert factors.tolist() == pytest.approx([0.6 / 10, 1])


@pytest.mark.parametrize(("banned", "factor"), [({}, 1), ({"other": "a flip"}, 0.7 / 4)])
def test_the_cap_needs_less_evidence_once_somebody_is_banned(banned, factor):
    model, source, screen = linear_model(10), CouplingFilter(), Screen()
    screen.banned = banned
    for number in range(1, 8):
        play_round(source, model, answering(model), number, nodes=4)
        clients = ["often" if number % 2 else f"once-{number}", *(f"{number}-{seat}" for seat in range(3))]
        judged = screen.judge(number, replace(source.last_round.evidence, clients=clients, population=40))
    assert judged.verdicts[0].factor == pytest.approx(factor)  # by chance, 4 rounds of 7 come 0.27% of times


def test_the_cap_gives_an_ever_present_client_its_fair_share():
    participation = Participation()
    for number in range(20):
        factors = participation.factors(["always", f"once-{number}"], population=20)
    assert factors.tolist() == pytest.approx([2 / 20, 1])


def test_the_bans_of_a_released_checkpoint_stand_and_its_evidence_calibrates():
    model, earlier, recorded = linear_model(10), CouplingFilter(), []
    for number in range(1, 9):
        play_round(earlier, model, answering(model), number, nodes=12)
        recorded.append((number, earlier.last_round.evidence))
    screen = {"banned": [["112", "a flip"]], "reference": {}, "cases": [], "participation": {}, "habits": {}}
    strategy = CouplingFilter()
    strategy.pipeline.restore(
        {"screen": screen, "watch": {"window": []}, "weights": {"claims": []}}, recorded
    )
    play_round(strategy, model, answering(model, flip(1, 9), attackers=(0, 1)), 9, nodes=12)
    assert strategy.banned == {"112": "a flip"}
    assert [verdict.outcome.kept_out for verdict in strategy.verdicts] == [True] * 2 + [False] * 9


def test_a_sudden_rush_for_seats_is_capped_within_five_rounds_and_uniform_sampling_never():
    rng, participation = np.random.default_rng(0), Participation()
    for _ in range(200):
        assert (participation.factors(rng.choice(100, 10, replace=False).astype(str), 100) == 1).all()
    for _ in range(5):
        seated = [*range(5), *rng.choice(range(5, 100), 5, replace=False)]
        factors = participation.factors(list(map(str, seated)), 100)
    assert factors[:5].max() < 0.2
