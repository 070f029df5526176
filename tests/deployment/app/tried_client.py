"""A ClientApp with all three kinds of message, node state and a mod."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp


def count_messages(message, context, call_next):
    seen = context.state.setdefault("seen", MetricRecord())
    seen[message.metadata.message_type] = seen.get(message.metadata.message_type, 0) + 1
    return call_next(message, context)


app = ClientApp(mods=[count_messages])


def examples(seed):
    """Ten overlapping clouds."""
    centres, rng = np.random.default_rng(0).normal(size=(10, 30)), np.random.default_rng(seed)
    labels = rng.integers(10, size=200)
    return (centres[labels] + 1.5 * rng.normal(size=(200, 30))) / 3, labels


@app.train()
def train(message, context):
    number = message.content["config"]["server-round"]
    inputs, labels = examples([context.node_config["partition-id"], number])
    if context.node_config.get("flips") and number >= context.run_config["flip-from"]:
        labels = np.where(labels == 1, 9, labels)
    weight, bias = message.content["arrays"].to_numpy_ndarrays()
    for _ in range(10):
        odds = np.exp(inputs @ weight.T + bias)
        errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]
        weight, bias = weight - errors.T @ inputs / len(labels), bias - errors.mean(axis=0)
    content = {"arrays": ArrayRecord([weight, bias]), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(content), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    inputs, labels = examples(context.node_config["partition-id"] + 1)
    weight, bias = message.content["arrays"].to_numpy_ndarrays()
    accuracy = float(np.mean((inputs @ weight.T + bias).argmax(axis=1) == labels))
    return Message(
        RecordDict({"m": MetricRecord({"accuracy": accuracy, "num-examples": 200})}), reply_to=message
    )


@app.query()
def query(message, context):
    settings = ConfigRecord({**context.node_config, "flip-from": context.run_config["flip-from"]})
    return Message(RecordDict({"seen": context.state["seen"], "settings": settings}), reply_to=message)


@app.query("secret")
def secret(message, context):
    raise KeyError("patient 7")
