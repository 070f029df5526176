import numpy as np
import pytest
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.multikrum import select_multikrum

from fedcouple.defence.rules.bulyan import BulyanRule
from fedcouple.defence.rules.median import MedianRule, TrimmedMeanRule
from fedcouple.strategies import DefendedStrategy, Krum
from tests.support import flattened, nudged, play_round, reply_to, seat_of, small_model

# Flower's strategies turn integer arrays into floats, and its distances need double precision.
MODEL = {name: a.astype(np.float64) for name, a in small_model().items() if name.startswith("out.")}


def one_at_a_time(contents, malicious, count):
    """Bulyan's selection as published. Flower's default takes all of them from one ranking."""
    rest, chosen = list(contents), []
    for _ in range(count):
        chosen += select_multikrum(rest, malicious, 1)
        rest = [content for content in rest if content is not chosen[-1]]
    return chosen


PAIRS = {
    "fedavg": lambda: (DefendedStrategy(), flower.FedAvg()),
    "median": lambda: (DefendedStrategy(rule=MedianRule()), flower.FedMedian()),
    "trimmed-mean": lambda: (DefendedStrategy(rule=TrimmedMeanRule()), flower.FedTrimmedAvg()),
    "krum": lambda: (Krum(num_malicious_nodes=2), flower.Krum(num_malicious_nodes=2)),
    "multi-krum": lambda: (
        Krum(num_malicious_nodes=2, num_nodes_to_select=5),
        flower.MultiKrum(num_malicious_nodes=2, num_nodes_to_select=5),
    ),
    "bulyan": lambda: (
        DefendedStrategy(rule=BulyanRule(num_malicious_nodes=1)),
        flower.Bulyan(num_malicious_nodes=1, selection_rule=one_at_a_time),
    ),
}


@pytest.mark.parametrize("nodes", [7, 10])
@pytest.mark.parametrize("name", PAIRS)
def test_the_model_is_the_one_that_flower_makes(name, nodes, storage):
    def answer(instruction):
        rng = np.random.default_rng([nodes, seat_of(instruction)])
        return reply_to(instruction, nudged(MODEL, rng, rng.uniform(0.05, 0.1)), int(rng.integers(50, 150)))

    def by_node(replies):  # ties between Krum scores go to the earlier update
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)

    ours, theirs = (play_round(each, MODEL, answer, nodes=nodes, tamper=by_node)[0] for each in PAIRS[name]())
    np.testing.assert_allclose(flattened(ours), flattened(theirs), atol=1e-12)
