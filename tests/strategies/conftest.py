import numpy as np
import pytest

from fedcouple.defence.rules.bulyan import BulyanRule
from fedcouple.defence.rules.flame import FlameRule
from fedcouple.defence.rules.fltrust import FLTrustRule
from fedcouple.defence.rules.foolsgold import FoolsGoldRule
from fedcouple.defence.rules.lfighter import LFighterRule
from fedcouple.defence.rules.median import MedianRule, TrimmedMeanRule
from fedcouple.strategies import CouplingFilter, DefendedStrategy, DPFedAvg, Krum, SmallerCluster


def server_update(number, model):
    rng = np.random.default_rng(number)
    return {name: 0.01 * rng.normal(size=values.shape) for name, values in model.items()}


def with_rule(rule, **settings):
    return lambda **options: DefendedStrategy(rule=rule(**settings), **options)


NAMED = {
    "fedavg": DefendedStrategy,
    "coupling-filter": CouplingFilter,
    "dp-fedavg": lambda **options: DPFedAvg(0.5, 0.1, **options),
    "dp-on-aggregate": lambda **options: DPFedAvg(0.5, 0.1, noise_on="aggregate", **options),
    "krum": lambda **options: Krum(num_malicious_nodes=1, num_nodes_to_select=3, **options),
    "smaller-cluster": SmallerCluster,
}
OTHERS = {
    "median": with_rule(MedianRule),
    "trimmed-mean": with_rule(TrimmedMeanRule),
    "bulyan": with_rule(BulyanRule),
    "foolsgold": with_rule(FoolsGoldRule),
    "fltrust": with_rule(FLTrustRule, server_update=server_update),
    "flame": with_rule(FlameRule),
    "lfighter": with_rule(LFighterRule),
    "filter+krum": lambda **options: CouplingFilter(aggregator=NAMED["krum"](), **options),
    "filter+dp": lambda **options: CouplingFilter(aggregator=NAMED["dp-fedavg"](), **options),
    "filter+median": lambda **options: CouplingFilter(aggregator=OTHERS["median"](), **options),
}


@pytest.fixture(params=NAMED)
def named(request):
    """Builds each strategy that has a class of its own."""
    return NAMED[request.param]


@pytest.fixture(params=NAMED | OTHERS)
def every(request):
    """Builds each strategy, rule and combination."""
    return (NAMED | OTHERS)[request.param]


@pytest.fixture(autouse=True)
def without_forced_collection(monkeypatch):
    """Some of Flower's strategies collect garbage after each array, which takes them half a minute."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)
