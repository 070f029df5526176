"""Somebody else's strategy behind the filter, and subclasses of the filter."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from fedcouple.defence.screening.screen import Judgement
from fedcouple.errors import FedcoupleError
from fedcouple.strategies import CouplingFilter, DefendedStrategy, Krum, Outcome, Verdict
from tests.support import (
    FIRST_NODE,
    LocalGrid,
    arrays_in,
    flattened,
    honest,
    model_in,
    play_round,
    record_of,
    reply_to,
    seat_of,
    small_model,
)

MODEL = {name: array for name, array in small_model().items() if array.ndim}


class Own(flower.Strategy):
    """Has none of FedAvg's options, and needs no number of examples."""

    def __init__(self):
        self.received = []

    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({"model": arrays, "config": ConfigRecord({"server-round": server_round})})
        return [Message(content, node, "train") for node in sample_nodes(grid, 10, 10)[0]]

    def aggregate_train(self, server_round, replies):
        self.received = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        return self.received[0].content["arrays"], None

    def configure_evaluate(self, server_round, arrays, config, grid):
        return []

    def aggregate_evaluate(self, server_round, replies):
        return None

    def summary(self):
        pass


def ban(strategy, seats):
    strategy.pipeline.screen.banned.update({str(FIRST_NODE + seat): "a flip" for seat in seats})
    return strategy


def test_it_gets_only_the_replies_that_passed_and_gets_them_bounded(storage, monkeypatch):
    strategy = CouplingFilter(aggregator=Own())
    verdicts = [Verdict(str(FIRST_NODE + seat)) for seat in range(10)]
    verdicts[0], verdicts[2] = Verdict("101", Outcome.DROPPED, factor=0), Verdict("103", factor=0.5)
    monkeypatch.setattr(
        strategy.pipeline.screen,
        "judge",
        lambda *_: Judgement(verdicts, np.array([1, 0.25] + [1] * 8), [], {}, {}),
    )
    moved = {name: array + 1 for name, array in MODEL.items()}
    play_round(strategy, MODEL, lambda i: reply_to(i, moved, 10**6 if seat_of(i) == 3 else 100))
    replies = strategy.aggregator.received
    assert [reply.metadata.src_node_id for reply in replies] == list(range(102, 111))
    assert [reply.content["metrics"]["num-examples"] for reply in replies[:4]] == [100, 50, 500, 100]
    for reply, step in zip(replies, (0.25, 1), strict=False):
        np.testing.assert_allclose(
            flattened(arrays_in(reply.content["arrays"])) - flattened(MODEL), step, 1e-5
        )


def test_replies_of_the_strategys_own_design_pass_and_one_unlike_them_does_not():
    def answer(instruction):
        records = {"arrays": record_of(model_in(instruction)), "control": record_of({"c": np.ones(2)})}
        return (
            Message(RecordDict(records), reply_to=instruction)
            if seat_of(instruction)
            else honest(instruction)
        )

    strategy = CouplingFilter(aggregator=Own())
    play_round(strategy, MODEL, answer)
    assert [set(reply.content) for reply in strategy.aggregator.received] == [{"arrays", "control"}] * 9


@pytest.mark.parametrize("loss", [None, np.nan, -1.0, [1.0]])
def test_one_clients_loss_cannot_ruin_a_strategy_that_reads_it(loss):
    def answer(instruction):
        given = 1.0 if seat_of(instruction) else loss
        return reply_to(instruction, MODEL, metrics={} if given is None else {"train_loss": given})

    with np.errstate(invalid="ignore"):
        model, _ = play_round(CouplingFilter(aggregator=flower.QFedAvg(0.1)), MODEL, answer)
    np.testing.assert_allclose(flattened(model or MODEL), flattened(MODEL))


class WaitsForAll(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        sample_nodes(grid, 10, 10)
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("connected", [10, 7])
@pytest.mark.parametrize(
    "build", [Own, lambda: flower.FedAdam(min_available_nodes=10, min_train_nodes=10), WaitsForAll]
)
def test_the_banned_are_neither_asked_nor_waited_for(build, connected, monkeypatch):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)
    strategy, grid = ban(CouplingFilter(aggregator=build()), (7, 8, 9)), LocalGrid(honest, connected)
    instructions = strategy.configure_train(1, record_of(MODEL), ConfigRecord(), grid)
    assert sorted(map(seat_of, instructions)) == list(range(7))


def test_bans_cost_no_seats_while_there_are_clients_to_fill_them():
    strategy = ban(CouplingFilter(aggregator=flower.FedAvg(fraction_train=0.1, min_train_nodes=5)), range(5))
    play_round(strategy, MODEL)
    assert [verdict.client for verdict in strategy.verdicts] == ["106", "107", "108", "109", "110"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: CouplingFilter(aggregator=Krum(fraction_train=0.5)),
        lambda: CouplingFilter(aggregator=flower.FedAdam(fraction_train=0.2), fraction_train=0.5),
        lambda: CouplingFilter(aggregator=flower.FedAdam(fraction_train=0.5), sampler=lambda _, c, n: c[:n]),
    ],
)
def test_the_share_of_clients_is_the_aggregators_unless_the_filter_is_given_one(build):
    play_round(strategy := build(), MODEL)
    assert len(strategy.verdicts) == 5


def test_server_momentum_cannot_leave_a_variance_negative():
    strategy = DefendedStrategy(aggregator=flower.FedAvgM(server_learning_rate=3.0))
    low = MODEL | {"norm.running_var": np.full(8, 0.1, np.float32)}
    model, _ = play_round(strategy, MODEL, lambda instruction: reply_to(instruction, low))
    np.testing.assert_allclose(model["norm.running_var"], 0.1)


def test_a_strategy_with_a_loop_of_its_own_runs_it_through_the_filter():
    class Looping(flower.FedAvg):
        def start(self, *arguments):
            self.result = super().start(*arguments)
            return self.result

    def answer(instruction):
        return reply_to(instruction, MODEL, 100 if seat_of(instruction) else -1)

    strategy = CouplingFilter(aggregator=Looping())
    strategy.start(LocalGrid(answer), record_of(MODEL), num_rounds=1)
    assert strategy.aggregator.result.train_metrics_clientapp[1]["updates-rejected"] == 1


PRIVATE = [
    lambda inner: flower.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 0.1, 10),
    lambda inner: flower.DifferentialPrivacyClientSideFixedClipping(inner, 1.0, 0.1, 10),
    lambda inner: flower.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.1, 10),
    lambda inner: flower.DifferentialPrivacyClientSideAdaptiveClipping(inner, 0.1, 10),
]


@pytest.mark.parametrize("private", PRIVATE)
def test_flowers_privacy_is_refused_inside_and_around_the_filter(private):
    with pytest.raises(FedcoupleError, match="differential privacy"):
        CouplingFilter(aggregator=private(flower.FedAvg()))
    grid = LocalGrid(honest)
    with pytest.raises(FedcoupleError, match="differential privacy"):
        private(CouplingFilter()).start(grid, record_of(MODEL))
    assert not grid.sent


@pytest.mark.parametrize("aggregator", [flower.FedAdam, legacy.FedAvg(), "fedadam"])
def test_what_is_no_strategy_for_this_api_is_refused(aggregator):
    with pytest.raises(TypeError, match="aggregator must be"):
        CouplingFilter(aggregator=aggregator)


def test_a_subclass_may_write_its_own_instructions():
    class Choosy(CouplingFilter):
        def configure_train(self, number, model, settings, grid):
            head = record_of({name: a for name, a in arrays_in(model).items() if name.startswith("out")})
            content = RecordDict({"head": head, "config": ConfigRecord({"server-round": number})})
            return (Message(content, FIRST_NODE + seat, "train") for seat in range(4))

    strategy = ban(Choosy(), [0])
    model, _ = play_round(strategy, MODEL)
    assert list(model) == ["out.weight", "out.bias"]
    assert [(v.client, v.outcome) for v in strategy.verdicts] == [
        (c, "accepted") for c in ("102", "103", "104")
    ]


def test_a_subclass_may_ask_other_clients_than_were_drawn():
    class Adding(CouplingFilter):
        def configure_evaluate(self, server_round, arrays, config, grid):
            content = next(iter(super().configure_evaluate(server_round, arrays, config, grid))).content
            return [Message(content, node, "evaluate") for node in grid.get_node_ids()]

    def count(contents, key):
        return MetricRecord({"replies": len(contents)})

    strategy = Adding(fraction_evaluate=0.2, evaluate_metrics_aggr_fn=count)
    assert (
        strategy.start(LocalGrid(honest), record_of(MODEL), 1).evaluate_metrics_clientapp[1]["replies"] == 10
    )


def test_a_subclass_that_goes_round_the_filter_is_told(caplog):
    class Blind(CouplingFilter):
        aggregate_train = flower.FedAvg.aggregate_train

    Blind().start(LocalGrid(honest), record_of(MODEL), num_rounds=2)
    assert "nothing was screened" in caplog.text


def test_each_verdict_reaches_the_callback_and_its_failure_costs_nothing():
    seen = []

    def alert(number, verdict):
        seen.append((number, verdict))
        raise ConnectionError

    strategy = CouplingFilter(on_verdict=alert)
    strategy.start(LocalGrid(lambda i: honest(i) if seat_of(i) else None, 3), record_of(MODEL), num_rounds=2)
    assert seen[3:] == [(2, verdict) for verdict in strategy.verdicts]
    assert [verdict.outcome for _, verdict in seen] == ["rejected", "accepted", "accepted"] * 2


@pytest.mark.parametrize(("named", "warnings"), [(2, 1), (3, 0)])
def test_nodes_without_a_registered_name_are_warned_of_once(named, warnings, caplog):
    names = {FIRST_NODE + seat: f"site-{seat}" for seat in range(named)}
    CouplingFilter().start(LocalGrid(honest, 3, names), record_of(MODEL), num_rounds=2)
    assert caplog.text.count("unauthenticated") == warnings
