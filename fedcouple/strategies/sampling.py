"""Who is asked to take part in a round."""

import logging
import time
from collections.abc import Callable, Sequence

from flwr.serverapp import Grid

from fedcouple.seeds import stream
from fedcouple.strategies.intake import printable

logger = logging.getLogger("flwr")

CONNECT_TIMEOUT = 3600.0

Sampler = Callable[[int, Sequence[str], int], Sequence[str]]
"""From the round's number, the eligible clients in order of name, and the number of seats: those chosen."""


def uniform(seed: int | None = None) -> Sampler:
    def sample(number: int, clients: Sequence[str], seats: int) -> list[str]:
        return [clients[i] for i in stream(seed, "seats", number).choice(len(clients), seats, replace=False)]

    return sample


class Directory:
    """Names nodes: by their registered name where they have one, else by their id."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def name(self, node_id: int) -> str:
        return self._names.get(node_id) or str(node_id)

    def connected(self, grid: Grid, at_least: int) -> dict[str, int]:
        """The connected nodes by name, once there are enough or the wait has gone on too long."""
        give_up, last_count = time.monotonic() + CONNECT_TIMEOUT, None
        while len(node_ids := list(grid.get_node_ids())) < at_least and time.monotonic() < give_up:
            if len(node_ids) != last_count:
                last_count = len(node_ids)
                logger.info("Waiting for nodes: %d of %d connected.", last_count, at_least)
            time.sleep(0.2)
        if isinstance(grid, Grid) and not self._names.keys() >= set(node_ids):
            taken = set(self._names.values())
            for node in grid.get_nodes():
                if node.node_id not in self._names:
                    name = printable(node.name)
                    self._names[node.node_id] = name if name and name not in taken else str(node.node_id)
                    taken.add(name)
        return {self.name(node_id): node_id for node_id in node_ids}
