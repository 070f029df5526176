"""The simulation's ClientApp. Each instruction names the run's settings and the client to play."""

from functools import lru_cache

import numpy as np
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcouple.client.local import LocalClient
from fedcouple.config import Config
from fedcouple.scenario.truth import Scenario
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.task import Task

app = ClientApp()


@lru_cache(maxsize=8)
def _federation(settings: str) -> tuple[Scenario, Task, list[np.ndarray]]:
    config = Config.model_validate_json(settings)
    task = shared_task(config.data)
    return Scenario(config), task, partition(task, config.data, config.federation.clients, config.seed)


def simulated_client(settings: str, index: int) -> LocalClient:
    scenario, task, rows = _federation(settings)
    examples = task.train.take(rows[index])
    return LocalClient(scenario.config, task.schema, examples, index, bool(scenario.malicious[index]))


@app.train()
def train(message: Message, context: Context) -> Message:
    instruction = message.content.config_records["config"]
    client = simulated_client(str(instruction["settings"]), int(str(instruction["client"])))
    return client.reply(message, client.config.training)
