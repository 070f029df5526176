"""Flower apps for benchmarks/deployment.py. After each round they add a line to the file `out`.

Stock Flower imports this file for every message, so whatever is slow is imported where it is used.
"""

import json
import resource
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

digits_client = ClientApp()
digits_server = ServerApp()
noise_client = ClientApp()
noise_server = ServerApp()


def _note(context: Context, accuracy: float | None = None) -> None:
    figures = {
        "at": time.monotonic(),
        "cpu": time.process_time(),
        "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,  # the peak, in Linux's unit
        "accuracy": accuracy,
    }
    with Path(str(context.run_config["out"])).open("a") as file:
        print(json.dumps(figures), file=file)


@digits_client.train()
def _train(message: Message, context: Context) -> Message:
    from fedcouple.client.app import simulated_client

    client = simulated_client(str(context.run_config["settings"]), int(context.node_config["partition-id"]))
    return client.reply(message, client.config.training)


@digits_server.main()
def _serve_digits(grid: Grid, context: Context) -> None:
    from flwr.serverapp.strategy import FedAvg

    from fedcouple.config import Config
    from fedcouple.server.evaluation import Evaluator, initial_model
    from fedcouple.tasks.loading import load_task

    config = Config.model_validate_json(str(context.run_config["settings"]))
    task, clients = load_task(config.data), config.federation.clients
    model = initial_model(config, task.schema)
    evaluator = Evaluator(model, task)

    def evaluate(number: int, arrays: ArrayRecord) -> None:
        scores, _ = evaluator.evaluate({name: array.numpy() for name, array in arrays.items()})
        _note(context, scores["accuracy"])

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
    strategy.start(grid, ArrayRecord(model.state_dict()), config.federation.rounds, evaluate_fn=evaluate)


@noise_client.train()
def _add_noise(message: Message, context: Context) -> Message:
    rng, arrays = np.random.default_rng(), message.content["arrays"].to_numpy_ndarrays()
    moved = ArrayRecord([array + rng.random(array.shape, np.float32) / 100 - 0.005 for array in arrays])
    return Message(RecordDict({"arrays": moved, "m": MetricRecord({"num-examples": 1})}), reply_to=message)


@noise_server.main()
def _serve_noise(grid: Grid, context: Context) -> None:
    from flwr.serverapp.strategy import FedAvg

    from fedcouple.strategies import CouplingFilter

    clients, values, rounds = (int(context.run_config[key]) for key in ("clients", "values", "rounds"))
    kind = CouplingFilter if context.run_config["filter"] else FedAvg
    strategy = kind(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
    shapes = [(100, values // 100 - 11), (100,), (10, 100)]
    first = ArrayRecord([np.random.default_rng(0).random(shape, np.float32) for shape in shapes])
    strategy.start(grid, first, rounds, evaluate_fn=lambda *_: _note(context))
