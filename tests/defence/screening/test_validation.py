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
def test_harm_from_the_first_round_is_bounded_and_then_kept_out_without_a_ban(validate):
    strategy, outcomes = CouplingFilter(validate=validate), []
    for number in range(1, 8):
        model, _ = play_round(strategy, START, one_goes_wrong, number)
        outcomes.append(strategy.verdicts[0].outcome)
    assert (outcomes[0], outcomes[-1]) == (Outcome.DOWN_WEIGHTED, Outcome.DROPPED)
    assert model["values"] == pytest.approx([1, 1])
    assert strategy.banned == {}


def test_an_exclusion_that_makes_the_model_worse_is_overruled():
    moves = np.array([1.0, 0.2, 0.2, 0.2])
    verdicts = [Verdict("a", Outcome.BANNED, "suspect", factor=0), *map(Verdict, "bcd")]
    first, *_ = Validation().review(
        verdicts, np.zeros(4, bool), np.ones(4), lambda s: (s @ moves - 0.4) ** 2 + 1e-3
    )
    assert (first.outcome, first.factor) == (Outcome.ACCEPTED, 1)
    assert "the model is better with it" in first.reason


@pytest.mark.parametrize(("seats", "most"), [(3, 7), (10, 21), (200, 49)])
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
