"""Deals a task's training examples to simulated clients."""

import numpy as np

from fedcouple.config import Data
from fedcouple.errors import FedcoupleError
from fedcouple.seeds import stream
from fedcouple.tasks.task import Task, has_class

MIN_EXAMPLES = 10  # for each client of an uneven partition, as far as the data allows


def partition(task: Task, data: Data, clients: int, seed: int) -> list[np.ndarray]:
    """Each client's rows of `task.train`, in ascending order."""
    labels = task.train.strata()
    _check(data, clients, len(labels))
    if data.partition == "missing-class" and task.schema.task == "regression":
        raise FedcoupleError(
            'a regression has no classes to miss; set data.partition to "dirichlet" or "iid"'
        )
    generator = stream(seed, "partition")
    if data.partition == "dirichlet":
        return _rows_by_owner(_dirichlet_owners(labels, clients, data.concentration, generator), clients)
    shares = _iid(len(labels), clients, data, generator)
    if data.partition == "missing-class":
        missing = has_class(task.train.labels, [task.schema.class_index(ref) for ref in data.missing_classes])
        for client in range(clients - round(data.missing_share * clients), clients):
            shares[client] = shares[client][~missing[shares[client]]]
            if not len(shares[client]):
                raise FedcoupleError(
                    f"data.missing-classes leaves client {client} with no examples; "
                    "name fewer classes or lower federation.clients"
                )
    return shares


def _check(data: Data, clients: int, examples: int) -> None:
    if data.partition == "missing-class" and not data.missing_classes:
        raise FedcoupleError('data.partition = "missing-class" needs data.missing-classes')
    if data.partition == "dirichlet" and (data.examples_per_client or data.size_spread):
        raise FedcoupleError(
            'data.partition = "dirichlet" sets the clients\' sizes itself, '
            "so it cannot be used with data.examples-per-client or data.size-spread"
        )
    if data.examples_per_client is None and clients > examples:
        raise FedcoupleError(
            f"{clients:,} clients cannot share {examples:,} training examples; "
            "lower federation.clients, or set data.examples-per-client to let them overlap"
        )
    if (data.examples_per_client or 0) > examples:
        raise FedcoupleError(
            f"data.examples-per-client is {data.examples_per_client:,}, "
            f"but there are only {examples:,} training examples"
        )


def _iid(examples: int, clients: int, data: Data, generator: np.random.Generator) -> list[np.ndarray]:
    logarithms = data.size_spread * generator.standard_normal(clients)
    weights = np.exp(logarithms - logarithms.max())
    if data.examples_per_client:
        sizes = np.minimum(_sizes(data.examples_per_client * clients, weights), examples)
        return [np.sort(generator.choice(examples, size, replace=False)) for size in sizes]
    owners = np.repeat(np.arange(clients), _sizes(examples, weights))
    return _rows_by_owner(generator.permutation(owners), clients)


def _fewest(examples: int, clients: int) -> int:
    return min(MIN_EXAMPLES, examples // clients)


def _sizes(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole sizes that sum to `total`: the minimum for each, and the rest in proportion to the weights."""
    fewest = _fewest(total, len(weights))
    rest = total - fewest * len(weights)
    ends = np.rint(rest * np.cumsum(weights) / weights.sum()).astype(np.int64)
    return fewest + np.diff(ends, prepend=0)


def _dirichlet_owners(
    labels: np.ndarray, clients: int, concentration: float, generator: np.random.Generator
) -> np.ndarray:
    owners = np.empty(len(labels), np.int64)
    for rows in _rows_by_owner(labels, 0):
        shares = generator.dirichlet(np.full(clients, concentration))
        owners[rows] = generator.choice(clients, len(rows), p=shares)

    # Redrawing until no client is too small may never end, so small clients take from the others' surplus.
    fewest = _fewest(len(labels), clients)
    shuffled = generator.permutation(len(labels))
    held = _rows_by_owner(owners[shuffled], clients)
    surplus = shuffled[np.concatenate([rows[fewest:] for rows in held])]
    takers = np.repeat(np.arange(clients), [max(fewest - len(rows), 0) for rows in held])
    given = generator.choice(surplus, len(takers), replace=False)
    # Handed out class by class, so that a client that is topped up stays as skewed as the rest.
    owners[given[np.argsort(labels[given], kind="stable")]] = takers
    return owners


def _rows_by_owner(owners: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=count))[:-1])
