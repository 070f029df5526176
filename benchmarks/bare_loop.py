"""Prints the seconds that torch.optim takes for the steps of a digits sweep alone, on every core.

Nothing is sent, averaged, evaluated or recorded, and the time of imports and loading is left out.
"""

import multiprocessing
import sys
import time

import torch

from fedcouple.launch.processes import core_count
from fedcouple.settings import load_config
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.models import build_model
from fedcouple.tasks.partitions import partition

CONFIG = load_config("digits")
TASK = shared_task(CONFIG.data)
FEATURES, LABELS = torch.from_numpy(TASK.schema.features(TASK.train.inputs)), torch.tensor(TASK.train.labels)


def train(seed: int, rounds: int = CONFIG.federation.rounds) -> None:
    federation, training = CONFIG.federation, CONFIG.training
    torch.manual_seed(seed)
    clients = [torch.from_numpy(rows) for rows in partition(TASK, CONFIG.data, federation.clients, seed)]
    model = build_model(CONFIG, TASK.schema)
    first = {name: values.clone() for name, values in model.state_dict().items()}
    for _ in range(rounds):
        model.load_state_dict(first)
        for client in torch.randperm(federation.clients)[: federation.per_round]:
            optimizer = torch.optim.SGD(model.parameters(), training.learning_rate, training.momentum)
            for _ in range(training.epochs):
                rows = clients[client][torch.randperm(len(clients[client]))]
                for inputs, labels in zip(
                    *(a[rows].split(training.batch_size) for a in (FEATURES, LABELS)), strict=True
                ):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                    optimizer.step()


if __name__ == "__main__":
    train(0, rounds=1)  # for the optimiser's own imports
    with multiprocessing.get_context("fork").Pool(core_count()) as pool:
        started = time.monotonic()
        pool.map(train, range(int(sys.argv[1])), chunksize=1)
        print(time.monotonic() - started)
