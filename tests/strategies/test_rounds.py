"""What holds for every strategy, from one round to the next."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy

from fedcouple.defence.layout import Layout
from fedcouple.defence.rules.median import MedianRule
from fedcouple.runs.storage import pack, unpack
from fedcouple.strategies import CouplingFilter, DefendedStrategy, Krum, Outcome
from tests.support import (
    FIRST_NODE,
    LocalGrid,
    arrays_in,
    assert_same_model,
    flattened,
    honest,
    model_in,
    nudged,
    play_round,
    record_of,
    reply_to,
    seat_of,
    small_model,
)

MODEL = small_model()


def with_two_flippers(instruction):
    reply = honest(instruction)
    if seat_of(instruction) > 1:
        return reply
    model = arrays_in(reply.content["arrays"])
    model["out.weight"][0] += 0.2 * (model["out.weight"][1] - model["out.weight"][0])
    return reply_to(instruction, model, examples=10**4)


def test_the_order_of_replies_changes_nothing(every):
    one, other = every(seed=0), every(seed=0)
    model, metrics = play_round(one, MODEL, with_two_flippers)
    reordered = play_round(other, MODEL, with_two_flippers, tamper=lambda replies: replies[::-1])
    assert_same_model(model, reordered[0])
    assert (metrics, one.verdicts) == (reordered[1], other.verdicts)


def test_the_stock_loop_runs_it_and_gets_the_coupling_check(every):
    strategy = every(seed=0)
    result = strategy.start(LocalGrid(honest), record_of(MODEL), num_rounds=2)
    model = arrays_in(result.arrays)
    assert isinstance(strategy, Strategy)
    assert Layout(MODEL).describes(model)
    assert 0 < np.abs(flattened(model) - flattened(MODEL)).max() < 0.5
    withheld = strategy.pipeline.privacy is not None and strategy.pipeline.privacy.noise_on == "aggregate"
    assert ["coupled" in metrics for metrics in result.train_metrics_clientapp.values()] == [not withheld] * 2


def test_the_stock_loop_returns_the_first_model_if_no_round_was_usable(named):
    result = named().start(LocalGrid(lambda instruction: None), record_of(MODEL), num_rounds=2)
    assert_same_model(arrays_in(result.arrays), MODEL)


DEGENERATE = {
    "zero": lambda instruction: reply_to(instruction, MODEL),
    "identical": lambda instruction: reply_to(instruction, nudged(MODEL, np.random.default_rng(0))),
    "mostly zero": lambda instruction: DEGENERATE["zero" if seat_of(instruction) > 2 else "identical"](
        instruction
    ),
    "one": lambda instruction: None if seat_of(instruction) else honest(instruction),
    "two": lambda instruction: None if seat_of(instruction) > 1 else honest(instruction),
    "none": lambda instruction: None,
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", DEGENERATE)
def test_a_degenerate_round_leaves_a_sound_model_and_a_reason_for_each_drop(every, kind):
    strategy = every(seed=0)
    model, _ = play_round(strategy, MODEL, DEGENERATE[kind])
    assert np.abs(flattened(model or MODEL) - flattened(MODEL)).max() < 0.5
    assert len(strategy.verdicts) == 10
    assert all(verdict.reason for verdict in strategy.verdicts if verdict.outcome.kept_out)
    assert all(0 <= verdict.weight < np.inf for verdict in strategy.verdicts)


def test_a_restored_pipeline_equals_an_unbroken_one(every, tmp_path):
    def run(restart):
        strategy, model, history = every(seed=0, fraction_train=0.7), MODEL, []
        for number in range(1, 9):
            answer = with_two_flippers if number > 4 else honest
            next_model, metrics = play_round(strategy, model, answer, number, nodes=12)
            model = next_model or model
            history.append((strategy.verdicts, strategy.last_round.coupling, dict(metrics), strategy.banned))
            if restart:
                (tmp_path / "state").write_bytes(pack(strategy.pipeline.state()))
                strategy = every(seed=0, fraction_train=0.7)
                strategy.pipeline.restore(unpack(tmp_path / "state"))
        return model, history

    (model, history), (resumed_model, resumed_history) = run(False), run(True)
    assert_same_model(model, resumed_model)
    assert history == resumed_history


def test_it_takes_the_keyword_arguments_of_fedavg(named):
    def answer(instruction):
        assert set(instruction.content) == {"weights", "settings"}
        content = {"model": record_of(model_in(instruction)), "scores": MetricRecord({"size": 3})}
        return Message(RecordDict(content), reply_to=instruction)

    def total(contents, key):
        return MetricRecord({"total": sum(content["scores"][key] for content in contents)})

    strategy = named(
        fraction_train=0.1,
        fraction_evaluate=0.7,
        min_train_nodes=5,
        min_evaluate_nodes=1,
        min_available_nodes=10,
        weighted_by_key="size",
        arrayrecord_key="weights",
        configrecord_key="settings",
        train_metrics_aggr_fn=total,
        evaluate_metrics_aggr_fn=total,
    )
    result = strategy.start(LocalGrid(answer), record_of(MODEL), num_rounds=1)
    used = sum(not verdict.outcome.kept_out for verdict in strategy.verdicts)
    assert len(strategy.verdicts) == 5 and used
    assert result.train_metrics_clientapp[1].get("total") == (None if strategy.pipeline.privacy else 3 * used)
    assert result.evaluate_metrics_clientapp[1]["total"] == 3 * 7


def test_a_counter_is_the_median_of_those_reported():
    def answer(instruction):
        counter = np.array([8, 9, 10**9][seat_of(instruction)])
        return reply_to(instruction, MODEL | {"norm.num_batches_tracked": counter})

    assert play_round(DefendedStrategy(), MODEL, answer, nodes=3)[0]["norm.num_batches_tracked"] == 9


def test_clients_go_by_their_registered_names_unless_two_share_one():
    names = {FIRST_NODE: "north", FIRST_NODE + 1: "north"}
    strategy = DefendedStrategy()
    strategy.start(LocalGrid(honest, 3, names), record_of(MODEL), num_rounds=1)
    assert {verdict.client for verdict in strategy.verdicts} == {"north", "102", "103"}


@pytest.mark.parametrize("banned", [4, 9, 10])
@pytest.mark.parametrize("aggregator", [DefendedStrategy, Krum])
def test_bans_that_leave_too_few_clients_shrink_the_round(banned, aggregator):
    strategy = CouplingFilter(aggregator=aggregator(), min_train_nodes=8, min_evaluate_nodes=8)
    strategy.pipeline.screen.banned.update({str(FIRST_NODE + seat): "a flip" for seat in range(banned)})
    grid = LocalGrid(honest)
    result = strategy.start(grid, record_of(MODEL), num_rounds=1)
    assert sorted(map(seat_of, grid.sent)) == sorted([*range(banned, 10)] * 2)
    assert Layout(MODEL).describes(arrays_in(result.arrays))


def test_a_client_whose_ban_is_lifted_is_asked_again():
    strategy = CouplingFilter()
    strategy.pipeline.screen.banned[str(FIRST_NODE)] = "a flip"
    strategy.lift_ban(FIRST_NODE)
    play_round(strategy, MODEL)
    assert (strategy.banned, len(strategy.verdicts)) == ({}, 10)


def test_krum_refuses_a_federation_that_is_too_small():
    with pytest.raises(ValueError, match="at least 6 updates"):
        play_round(Krum(num_malicious_nodes=3), MODEL, nodes=5)


def test_nodes_that_leave_later_cost_krum_a_round_and_not_the_run():
    strategy = Krum(num_malicious_nodes=3)
    play_round(strategy, MODEL)
    assert play_round(strategy, MODEL, number=2, nodes=5)[0] is None
    assert {verdict.outcome for verdict in strategy.verdicts} == {Outcome.DROPPED}
    assert play_round(strategy, MODEL, number=3)[0] is not None


def test_a_void_guarantee_is_logged_once(caplog):
    Krum(num_malicious_nodes=4).start(LocalGrid(honest), record_of(MODEL), num_rounds=2)
    assert caplog.text.count("Krum's guarantee is void") == 1


def test_the_filters_norm_bound_holds_for_a_rule_that_makes_its_own_step(monkeypatch, storage):
    strategy = CouplingFilter(aggregator=DefendedStrategy(rule=MedianRule()))
    judge = strategy.pipeline.screen.judge
    monkeypatch.setattr(
        strategy.pipeline.screen, "judge", lambda *given: replace(judge(*given), shrinks=np.full(10, 0.25))
    )
    model, _ = play_round(strategy, MODEL, DEGENERATE["identical"])
    update = flattened(nudged(MODEL, np.random.default_rng(0))) - flattened(MODEL)
    np.testing.assert_allclose(flattened(model) - flattened(MODEL), update / 4, atol=1e-6)
    assert sum(verdict.weight for verdict in strategy.verdicts) == pytest.approx(0.25)
