"""`aggregate_train` beside Flower's own strategies, on the same replies."""

import logging
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as stock

from benchmarks.measure import Comparison, median_seconds
from fedcouple.server.standalone import set_identity
from fedcouple.strategies import CouplingFilter, DPFedAvg, Krum

Shapes = dict[str, tuple[int, ...]]


def _network(widths: list[int], kernel: int, features: int, classes: int) -> Shapes:
    shapes: Shapes = {}
    for layer, (before, after) in enumerate(pairwise(widths)):
        shapes |= {f"conv{layer}.weight": (after, before, kernel, kernel), f"conv{layer}.bias": (after,)}
        shapes |= {
            f"norm{layer}.{part}": (after,) for part in ("weight", "bias", "running_mean", "running_var")
        }
    return shapes | {"out.weight": (classes, features), "out.bias": (classes,)}


SMALL = _network([1, 16, 32], 5, 1568, 10)
SIZES = {
    "10 × 29k": (10, SMALL),
    "100 × 29k": (100, SMALL),
    "10 × 11M": (10, _network([3, *[64] * 5, *[128] * 4, *[256] * 4, *[512] * 4], 3, 512, 10)),
    "100 × 1M": (100, _network([3, 64, 128, 256, 256], 3, 256, 10)),
    "100 × 1M, 1,000 classes": (100, _network([3, 64, 256, 128], 3, 512, 1000)),
}


class _Nodes:
    def __init__(self, count: int) -> None:
        self.get_node_ids = lambda: list(range(2, 2 + count))


class _Round:
    """A global model and its clients' replies, wrapped afresh for each call since Flower's DP edits them."""

    def __init__(self, clients: int, shapes: Shapes) -> None:
        rng = np.random.default_rng(0)
        base = {name: rng.random(shape, np.float32) + 0.5 for name, shape in shapes.items()}
        self.grid: Any = _Nodes(clients)
        self.model = ArrayRecord({name: Array(values) for name, values in base.items()})
        self.trained = [
            {name: Array(v + (rng.random(v.shape, np.float32) - 0.5) / 100) for name, v in base.items()}
            for _ in range(clients)
        ]
        self.number = 0

    def ready(self, strategy: stock.Strategy) -> Callable[[], object]:
        self.number += 1
        replies = []
        for instruction in strategy.configure_train(self.number, self.model, ConfigRecord(), self.grid):
            arrays = ArrayRecord(dict(self.trained[instruction.metadata.dst_node_id - 2]))
            metrics = MetricRecord({"num-examples": 600, "loss": 0.5})
            replies.append(Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=instruction))
        return partial(strategy.aggregate_train, self.number, replies)

    def seconds(self, strategy: stock.Strategy) -> float:
        aggregate = self.ready(strategy)
        started = time.perf_counter()
        aggregate()
        return time.perf_counter() - started

    def extra_mib(self, strategy: stock.Strategy) -> float:
        aggregate = self.ready(strategy)
        tracemalloc.start()
        aggregate()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 2**20


def aggregation() -> Iterator[Comparison]:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    set_identity()
    for size, (clients, shapes) in SIZES.items():
        round_ = _Round(clients, shapes)
        pairs: dict[str, tuple[stock.Strategy, stock.Strategy]] = {
            "CouplingFilter beside FedAvg": (stock.FedAvg(), CouplingFilter()),
            "Krum": (stock.Krum(num_malicious_nodes=1), Krum(num_malicious_nodes=1)),
            "DPFedAvg": (
                stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(), 0.5, 0.1, clients),
                DPFedAvg(0.5, 0.1),
            ),
        }
        for name, (theirs, mine) in list(pairs.items())[: 1 if "classes" in size else None]:
            warm_up = 40 if shapes is SMALL else 8  # fills the coupling window and the filter's reference
            for _ in range(warm_up):
                round_.seconds(mine)
            repeats = 25 if shapes is SMALL else 3
            times = median_seconds([partial(round_.seconds, theirs), partial(round_.seconds, mine)], repeats)
            memory = round_.extra_mib(theirs), round_.extra_mib(mine)
            yield Comparison(f"{name}, {size}", 1000 * times[0], 1000 * times[1], "ms", *memory)
