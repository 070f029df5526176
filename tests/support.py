"""Federations that run inside the test's process."""

import itertools

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from hypothesis import strategies as st

from fedcouple.defence.head import find_head
from fedcouple.defence.layout import Layout
from fedcouple.defence.rules.base import Round
from fedcouple.defence.updates import Updates

FIRST_NODE = 101
generators = st.integers(0, 2**32).map(np.random.default_rng)


class LocalGrid(Grid):
    """Answers each instruction with `answer(instruction)`: a reply, or None for silence.

    Nodes are numbered from FIRST_NODE. `answer` runs when the reply is pulled, so what it raises
    stands for a reply that Flower cannot read.
    """

    def __init__(self, answer=None, nodes=10, names=None):
        self.answer = answer
        self.node_ids = list(range(FIRST_NODE, FIRST_NODE + nodes))
        self.names = names or {}  # by node id
        self.sent = []
        self._pending = {}
        self._ids = itertools.count()

    def get_node_ids(self):
        return list(self.node_ids)

    def get_nodes(self):
        return [NodeInfo(node_id=node, name=self.names.get(node, "")) for node in self.node_ids]

    def push_messages(self, messages):
        pushed = {str(next(self._ids)): message for message in messages}
        for id_, message in pushed.items():
            message.metadata.__dict__["_message_id"] = id_
        self._pending.update(pushed)
        self.sent += pushed.values()
        return list(pushed)

    def pull_messages(self, message_ids):
        replies = [self.answer(self._pending.pop(id_)) for id_ in message_ids if id_ in self._pending]
        return [reply for reply in replies if reply is not None]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def set_run(self, run):
        self._run = run

    @property
    def run(self):
        return self._run


def record_of(arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def arrays_in(record):
    return {name: array.numpy() for name, array in record.items()}


def model_in(instruction):
    return arrays_in(next(iter(instruction.content.array_records.values())))


def seat_of(instruction):
    """The index, from 0, of the node that an instruction goes to."""
    return instruction.metadata.dst_node_id - FIRST_NODE


def round_of(instruction):
    return next(iter(instruction.content.config_records.values()))["server-round"]


def reply_to(instruction, arrays=None, examples=100, metrics=None):
    """A training reply as a stock client sends it, or without arrays an evaluation reply."""
    content = RecordDict({"metrics": MetricRecord({"num-examples": examples, **(metrics or {})})})
    if arrays is not None:
        content["arrays"] = record_of(arrays)
    return Message(content, reply_to=instruction)


def small_model(seed=0, classes=4):
    """A linear layer, a BatchNorm and an output layer, with PyTorch's names."""
    rng = np.random.default_rng(seed)
    model = {
        "hidden.weight": rng.normal(size=(8, 6)),
        "hidden.bias": rng.normal(size=8),
        "norm.weight": np.ones(8),
        "norm.bias": np.zeros(8),
        "norm.running_mean": rng.normal(size=8),
        "norm.running_var": rng.uniform(1, 2, size=8),
        "norm.num_batches_tracked": np.array(7),
        "out.weight": rng.normal(size=(classes, 8)),
        "out.bias": rng.normal(size=classes),
    }
    return {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in model.items()}


def nudged(model, rng, size=0.01):
    """The model with noise on its floating-point arrays, and its counters one higher."""
    return {
        name: np.asarray(a + (size * rng.normal(size=a.shape) if a.dtype.kind == "f" else 1), a.dtype)
        for name, a in model.items()
    }


def honest(instruction):
    """A repeatable answer: a small random update, or a loss if the instruction is to evaluate."""
    rng = np.random.default_rng([round_of(instruction), seat_of(instruction)])
    if instruction.metadata.message_type == "evaluate":
        return reply_to(instruction, metrics={"loss": float(rng.random())})
    return reply_to(instruction, nudged(model_in(instruction), rng), metrics={"loss": float(rng.random())})


def play_round(strategy, model, answer=honest, number=1, nodes=10, tamper=list):
    """One round by direct calls: the next model or None, and the metrics. `tamper` edits the replies."""
    grid = LocalGrid(answer, nodes)
    instructions = strategy.configure_train(number, record_of(model), ConfigRecord(), grid)
    record, metrics = strategy.aggregate_train(number, tamper(grid.send_and_receive(instructions)))
    return None if record is None else arrays_in(record), metrics


def updates_of(base, models, clients=None):
    """The models' updates from `base`, as intake would hand them on."""

    def flat(arrays):
        return {name: np.ravel(values) for name, values in arrays.items()}

    clients = clients or [f"client-{index}" for index in range(len(models))]
    return Updates(Layout(base), flat(base), clients, [flat(model) for model in models])


def updates_from_rows(rows, dtype=np.float32, clients=None):
    """A matrix as the updates to a model that is one vector of zeros."""
    rows = np.asarray(rows, dtype)
    return updates_of({"values": np.zeros_like(rows[0])}, [{"values": row} for row in rows], clients)


def apply_rule(rule, updates, weights=None, number=1, seed=0):
    """The rule's aggregate, and the step that it stands for."""
    weights = np.ones(len(updates)) if weights is None else np.asarray(weights, float)
    head, rng = find_head(updates.layout), np.random.default_rng(seed)
    aggregate = rule.aggregate(Round(number, updates, weights, head, rng))
    return aggregate, updates.combine(aggregate.coefficients) if aggregate.step is None else aggregate.step


def flattened(model):
    """A model's floating-point values as one vector."""
    return np.concatenate([a.ravel() for a in model.values() if a.dtype.kind == "f"], dtype=np.float64)


def assert_same_model(model, other):
    assert list(model) == list(other)
    for name in model:
        np.testing.assert_array_equal(model[name], other[name], err_msg=name, strict=True)
