"""The simulation's ClientApp. Each instruction names the run's settings and the client to play."""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedcouple.client.cohort import Batching, CohortClient, choose_batching, fit_together
from fedcouple.config import Config
from fedcouple.scenario.truth import Scenario
from fedcouple.strategies.codec import from_record
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.task import Task

app = ClientApp()
_prepared: dict[int, CohortClient] = {}  # by the id of the instruction that each is about to get


@lru_cache(maxsize=8)
def _federation(settings: str) -> tuple[Scenario, Task, list[np.ndarray]]:
    config = Config.model_validate_json(settings)
    task = shared_task(config.data)
    return Scenario(config), task, partition(task, config.data, config.federation.clients, config.seed)


def simulated_client(settings: str, index: int, *, honest: bool = False) -> CohortClient:
    scenario, task, rows = _federation(settings)
    malicious = bool(scenario.malicious[index]) and not honest
    return CohortClient(scenario.config, task.schema, task.train.take(rows[index]), index, malicious)


@lru_cache(maxsize=8)
def batching(settings: str) -> Batching | None:
    return choose_batching(simulated_client(settings, 0, honest=True))


def _addressee(message: Message) -> CohortClient:
    instruction = message.content["config"]
    return simulated_client(str(instruction["settings"]), int(str(instruction["client"])))


@app.train()
def train(message: Message, context: Context) -> Message:
    client = _prepared.pop(id(message), None) or _addressee(message)
    return client.reply(message, client.config.training)


def answer(messages: Sequence[Message]) -> list[Message]:
    """The app's replies to a cohort's instructions, which are of one run and one round."""
    with contextlib.suppress(Exception):  # each client then meets the cause itself, and reports it
        _prepare(messages)
    replies = []
    for message in messages:
        context = Context(message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {})
        try:
            replies.append(app(message, context))
        except Exception as error:
            reason = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(error).__name__}: {error}")
            replies.append(Message(reason, reply_to=message))
    return replies


def _prepare(messages: Sequence[Message]) -> None:
    instruction, model = messages[0].content["config"], messages[0].content["arrays"]
    if chosen := batching(str(instruction["settings"])):
        clients = {id(m): _addressee(m) for m in messages if m.content["arrays"] is model}
        arrays = from_record(cast(ArrayRecord, model))
        fit_together(chosen, list(clients.values()), arrays, int(str(instruction["server-round"])))
        _prepared.update(clients)
