"""A model of two values, whose loss is its squared distance from a known best."""

import numpy as np
import pytest

from fedcouple.defence.screening.validation import Validation
from fedcouple.errors import FedcoupleError
from fedcouple.strategies import CouplingFilter, DPFedAvg, Outcome, Verdict
from tests.support import arrays_in, play_round, reply_to, seat_of

START = {"values": np.zeros(2, "f")}


def losses(arrays):
    return (arrays_in(arrays)["values"] - 1) ** 2 + 0.1


def one_goes_wrong(instruction):
    return reply_to(instruction, {"values": np.full(2, -1 if seat_of(instruction) == 0 else 1, "f")})


@pytest.mark.parametrize(
    "validate", [losses, lambda arrays: float(losses(arrays).mean())], ids=["each", "one"]
)
def test_harm_from_the_first_round_is_bounded_without_a_ban(validate):
    strategy = CouplingFilter(validate=validate)
    for number in range(1, 8):
        play_round(strategy, START, one_goes_wrong, number)
        assert [bool(verdict.reason) for verdict in strategy.verdicts] == [True] + [False] * 9
    assert strategy.verdicts[0].weight == pytest.approx(0.1 / 8, rel=0.02)
    assert strategy.banned == {}


def review_rounds(moves, rounds=8, trusted=()):
    """Each of 100 examples has its own value, and a loss that falls as that grows."""
    validation, clients = Validation(), range(len(moves))
    for _ in range(rounds):
        verdicts = validation.review(
            [Verdict(str(client)) for client in clients],
            np.isin(clients, trusted),
            np.ones(len(moves)),
            lambda shares: np.logaddexp(0, -shares @ moves),
        )
    return np.array([verdict.factor for verdict in verdicts])


def honest_moves(seed):
    return 0.5 + 0.3 * np.random.default_rng(seed).normal(size=(10, 100))


def test_harm_to_a_few_examples_is_kept_out_and_harm_to_all_is_only_bounded():
    moves = honest_moves(0)
    moves[0, :10] -= 10
    assert review_rounds(moves)[0] == 0
    moves[0] = honest_moves(0)[0] - 2
    assert review_rounds(moves)[0] == pytest.approx(1 / 8)


def test_a_few_examples_are_not_helped_at_the_expense_of_all_the_rest():
    moves = np.full((10, 100), 3.0)
    moves[:, :30] = -3
    moves[0] += np.where(np.arange(100) < 30, 2, -2)
    assert review_rounds(moves).tolist() == [1] * 10


def test_gains_by_chance_seldom_move_any_weight():
    assert np.mean([(review_rounds(honest_moves(seed), rounds=1) != 1).any() for seed in range(40)]) < 0.6
    assert min(review_rounds(honest_moves(seed)).min() for seed in range(10)) > 0


def test_a_trusted_client_keeps_its_weight_and_nobody_gains_more_than_threefold():
    moves = honest_moves(0)
    moves[0] -= 2
    moves[1] += 5
    factors = review_rounds(moves, trusted=[0])
    assert (factors[0], factors.max()) == (1, 3)


def test_a_client_that_helps_the_model_is_not_banned():
    verdicts = [Verdict("a", Outcome.BANNED, "suspect", score=9, factor=0), *map(Verdict, "bcd")]
    for gain, outcome in [(0.01, Outcome.DROPPED), (-0.01, Outcome.BANNED)]:
        reviewed = Validation().review(
            verdicts, np.zeros(4, bool), np.ones(4), lambda s, g=gain: 1 - g * s[0]
        )
        assert reviewed[0].outcome is outcome


def test_shuffled_examples_still_find_harm_and_are_reported(caplog):
    rng = np.random.default_rng(0)
    strategy = CouplingFilter(validate=lambda arrays: rng.permutation(losses(arrays)[0] * np.arange(50)))
    play_round(strategy, START, one_goes_wrong)
    assert strategy.verdicts[0].weight < 0.02
    assert "different losses in two calls" in caplog.text


def test_an_exclusion_that_makes_the_model_worse_is_overruled():
    moves = np.array([1.0, 0.2, 0.2, 0.2])
    verdicts = [Verdict("a", Outcome.BANNED, "suspect", factor=0), *map(Verdict, "bcd")]
    first, *_ = Validation().review(
        verdicts, np.zeros(4, bool), np.ones(4), lambda s: (s @ moves - 0.4) ** 2 + 1e-3
    )
    assert (first.outcome, first.factor) == (Outcome.ACCEPTED, 1)
    assert "the model is better with it" in first.reason


def test_a_gain_that_any_update_may_show_does_not_acquit_since_a_backdoor_costs_no_loss():
    verdicts = [Verdict("a", Outcome.DROPPED, "is coupled", factor=0), *map(Verdict, "bcd")]
    first, *_ = Validation().review(verdicts, np.zeros(4, bool), np.ones(4), lambda s: 1 - 0.6 * s[0])
    assert (first.outcome, first.factor) == (Outcome.DROPPED, 0)  # it would take 15% off the loss


@pytest.mark.parametrize(("seats", "most"), [(3, 12), (10, 26), (200, 54)])
def test_the_calls_stay_within_the_stated_number(seats, most):
    calls = []
    strategy = CouplingFilter(validate=lambda arrays: calls.append(1) or losses(arrays))
    for number in (1, 2, 3):
        calls.clear()
        play_round(strategy, START, one_goes_wrong, number, seats)
        assert 0 < len(calls) <= most


def test_every_seat_of_a_large_round_is_tried_in_turn():
    def last_goes_wrong(instruction):
        return reply_to(instruction, {"values": np.full(2, -2 if seat_of(instruction) == 59 else 0.9, "f")})

    strategy = CouplingFilter(validate=losses)
    for number in (1, 2, 3, 4):
        play_round(strategy, START, last_goes_wrong, number, nodes=60)
    assert [v.client for v in strategy.verdicts if v.reason] == ["160"]


def test_it_sees_only_noised_updates():
    seen = []
    private = DPFedAvg(noise_multiplier=100.0, clipping_norm=1.0)
    strategy = CouplingFilter(aggregator=private, validate=lambda arrays: seen.append(losses(arrays)) or 1.0)
    play_round(
        strategy, {"values": np.zeros(500, "f")}, lambda m: reply_to(m, {"values": np.zeros(500, "f")})
    )
    assert min(map(np.mean, seen)) > 100


def test_a_loss_that_is_not_finite_excludes_nobody_and_is_reported(caplog):
    strategy = CouplingFilter(validate=lambda arrays: float("nan"))
    play_round(strategy, START, one_goes_wrong)
    assert {verdict.outcome for verdict in strategy.verdicts} == {Outcome.ACCEPTED}
    assert "validate returned a loss that is not finite" in caplog.text


@pytest.mark.parametrize("result", [None, [], "low", {"loss": 1.0}])
def test_what_is_no_loss_is_refused(result):
    with pytest.raises(FedcoupleError, match="validate must return"):
        play_round(CouplingFilter(validate=lambda arrays: result), START, one_goes_wrong)
