from flwr.app import Message, RecordDict
from flwr.superlink.grid import InMemoryGrid

from fedcouple.strategies import Outcome
from fedcouple.strategies.exchange import GuardedGrid
from tests.support import FIRST_NODE, LocalGrid, honest, record_of, reply_to, seat_of, small_model


class FlowersGrid(LocalGrid, InMemoryGrid):
    """Passes for one of Flower's own grids, which `start` guards."""


def exchange(answer):
    instructions = [Message(RecordDict(), FIRST_NODE + seat, "train") for seat in range(3)]
    return GuardedGrid(LocalGrid(answer)).send_and_receive(instructions, timeout=0)


def test_a_reply_that_cannot_be_inflated_costs_only_itself(named):
    def answer(instruction):
        if seat_of(instruction) == 2:
            raise ValueError("object content does not match its id")
        return honest(instruction)

    strategy = named(fraction_evaluate=1.0)
    result = strategy.start(FlowersGrid(answer), record_of(small_model()), num_rounds=2)
    assert sorted(result.evaluate_metrics_clientapp) == [1, 2]
    for verdicts in (strategy.verdicts, strategy.evaluation_rejections):
        [rejection] = [verdict for verdict in verdicts if verdict.outcome is Outcome.REJECTED]
        assert rejection.client == str(FIRST_NODE + 2)
        assert "could not read the reply" in rejection.reason


def test_a_silent_node_does_not_cost_the_later_ones_their_replies():
    replies = exchange(lambda instruction: reply_to(instruction) if seat_of(instruction) else None)
    assert [reply.metadata.src_node_id for reply in replies] == [FIRST_NODE + 1, FIRST_NODE + 2]


def test_a_node_that_has_left_is_not_waited_for(named):
    def answer(instruction):
        if seat_of(instruction) != 2:
            return honest(instruction)
        grid.node_ids = [node for node in grid.node_ids if node != FIRST_NODE + 2]
        return None

    grid, strategy = FlowersGrid(answer), named(fraction_evaluate=0.0)
    strategy.start(grid, record_of(small_model()), num_rounds=1, timeout=3600)
    [rejection] = [verdict for verdict in strategy.verdicts if verdict.outcome is Outcome.REJECTED]
    assert rejection.client == str(FIRST_NODE + 2)
    assert "disconnected" in rejection.reason


def test_a_run_stops_early_when_asked_to(named):
    result = named().start(
        FlowersGrid(honest), record_of(small_model()), num_rounds=5, should_stop=lambda number, _: number == 2
    )
    assert sorted(result.train_metrics_clientapp) == [1, 2]


def test_a_reply_counts_for_the_node_that_was_asked_whatever_it_says():
    def answer(instruction):
        return reply_to(Message(RecordDict(), 999, "train", group_id=instruction.metadata.group_id))

    assert [reply.metadata.src_node_id - FIRST_NODE for reply in exchange(answer)] == [0, 1, 2]


def test_a_reply_without_the_nonce_is_an_error():
    replies = exchange(lambda instruction: reply_to(Message(RecordDict(), FIRST_NODE, "train")))
    assert ["nonce" in reply.error.reason for reply in replies] == [True] * 3
