"""A round's training under each recipe: the ClientApp on one instruction at a time, then on the cohort."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict

from benchmarks.measure import Comparison, paired
from benchmarks.simulations import write_table
from fedcouple.client import app
from fedcouple.launch import worker
from fedcouple.server.checks import checked_config
from fedcouple.server.clients import client_settings
from fedcouple.strategies.codec import to_record
from fedcouple.tasks.weights import arrays_of

OWN = Path(__file__).with_name("own_model.py")
SLOW = "training.learning-rate=0.001"
ON_DIGITS = {
    "SGD": [],
    "Adam": ["training.optimizer=adam", SLOW],
    "AdamW, cosine": [
        "training.optimizer=adamw",
        "training.weight-decay=0.01",
        "training.schedule=cosine",
        SLOW,
    ],
    "FedProx": ["training.proximal-mu=0.1"],
    "Sites that differ": ["data.partition=dirichlet", "sites.slow.share=0.3", "sites.slow.epochs=1"],
    "A model with tanh": [f"model.name={OWN}:smooth", "data.examples-per-client=45"],
    "An imported optimiser": ["training.optimizer=torch.optim:RMSprop", SLOW],
    "A loss of one's own": ["model.loss=torch.nn:MultiMarginLoss"],
    "bfloat16": ["training.precision=bfloat16"],
}


def _seconds(action: Callable[[], object], repeats: int = 3) -> float:
    started = time.process_time()
    for _ in range(repeats):
        action()
    return (time.process_time() - started) / repeats


def _compare(name: str, source: str, overrides: list[str]) -> Comparison:
    settings = client_settings(checked_config(source, overrides))
    model = to_record(arrays_of(app.simulated_client(settings, 0).model))
    told = (ConfigRecord({"settings": settings, "client": at, "server-round": 1}) for at in range(10))
    messages = [Message(RecordDict({"arrays": model, "config": config}), 2, "train") for config in told]
    sides = (lambda: [app.train(message, None) for message in messages]), lambda: app.answer(messages)
    _warm_up, *pairs = ([_seconds(side) for side in sides] for _ in range(4))
    return paired(name, *zip(*pairs, strict=True), "batched" if app.batching(settings) else "one by one")


def recipes() -> Iterator[Comparison]:
    worker.load()
    for name, overrides in ON_DIGITS.items():
        yield _compare(name, "digits", overrides)
    with tempfile.TemporaryDirectory() as scratch:
        table = str(write_table(Path(scratch), rows=1250))
        yield _compare("Regression, 100 rows a client", table, ["data.task=regression"])
