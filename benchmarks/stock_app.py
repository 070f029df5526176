"""The same job as a competent user would write it on stock Flower.

It takes its settings, data and model from fedcouple, and nothing else.
"""

import json
from functools import lru_cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import DataLoader, TensorDataset

from fedcouple.config import Config
from fedcouple.seeds import stream
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.models import build_model, seeded_model
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.task import Examples, Schema

client = ClientApp()
server = ServerApp()


def tensors(examples: Examples, schema: Schema) -> TensorDataset:
    return TensorDataset(torch.from_numpy(schema.features(examples.inputs)), torch.tensor(examples.labels))


def first_model(config: Config, schema: Schema) -> torch.nn.Module:
    """With the weights that fedcouple starts from."""
    return seeded_model(config, schema, int(stream(config.seed, "model").integers(2**63)))


@lru_cache
def federation(settings: str) -> tuple[Config, Schema, list[TensorDataset]]:
    config = Config.model_validate_json(settings)
    task = shared_task(config.data)
    parts = partition(task, config.data, config.federation.clients, config.seed)
    return config, task.schema, [tensors(task.train.take(rows), task.schema) for rows in parts]


@client.train()
def train(message: Message, context: Context) -> Message:
    config, schema, datasets = federation(str(context.run_config["settings"]))
    dataset, training = datasets[int(context.node_config["partition-id"])], config.training
    model = build_model(config, schema)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=training.learning_rate, momentum=training.momentum)
    model.train()
    for _ in range(training.epochs):
        for inputs, labels in DataLoader(dataset, batch_size=training.batch_size, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    metrics = MetricRecord({"num-examples": len(dataset)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = Config.model_validate_json(str(context.run_config["settings"]))
    task = shared_task(config.data)
    model, test = first_model(config, task.schema), tensors(task.test, task.schema)

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
        if number == 0:
            return None  # fedcouple does not score the untrained model either
        model.load_state_dict(arrays.to_torch_state_dict())
        model.eval()
        with torch.no_grad():
            hits = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(test, batch_size=128))
        with Path(str(context.run_config["log"])).open("a") as log:
            print(json.dumps({"accuracy": hits / len(test)}), file=log)
        return MetricRecord({"accuracy": hits / len(test)})

    seats, clients = config.federation.per_round, config.federation.clients
    strategy = FedAvg(fraction_train=seats / clients, min_train_nodes=seats, fraction_evaluate=0.0)
    strategy.start(grid, ArrayRecord(model.state_dict()), config.federation.rounds, evaluate_fn=evaluate)
