"""Who is asked to take part in a round."""

import logging
import time
from collections.abc import Callable, Collection, Sequence

from flwr.serverapp import Grid

from fedcouple.seeds import stream
from fedcouple.strategies.exchange import ForwardingGrid
from fedcouple.strategies.intake import printable

logger = logging.getLogger("flwr")

Sampler = Callable[[int, Sequence[str], int], Sequence[str]]
"""From the round's number, the eligible clients in order of name, and the number of seats: those chosen."""


def uniform(seed: int | None, number: int, clients: Sequence[str], seats: int) -> list[str]:
    """With its seed bound, a Sampler."""
    drawn = stream(seed, "seats", number).choice(len(clients), seats, replace=False)
    return [clients[i] for i in drawn.tolist()]


class Directory:
    """Names nodes: by their registered name where they have one, else by their id."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def name(self, node_id: int) -> str:
        return self._names.get(node_id) or str(node_id)

    def known(self) -> dict[str, int]:
        """Every node seen so far, by name."""
        return {name: node_id for node_id, name in self._names.items()}

    def connected(
        self, grid: Grid, at_least: int = 0, banned: Callable[[], Collection[str]] = tuple
    ) -> dict[str, int]:
        """The connected nodes by name, once there are enough. The banned count, connected or not."""
        last_count = None
        while (count := len((nodes := self._look(grid)).keys() | set(banned()))) < at_least:
            if count != last_count:
                last_count = count
                logger.info("Waiting for nodes: %d of %d connected.", count, at_least)
            time.sleep(0.2)
        return nodes

    def _look(self, grid: Grid) -> dict[str, int]:
        node_ids = list(grid.get_node_ids())
        if new := [node_id for node_id in node_ids if node_id not in self._names]:
            nodes = ForwardingGrid(grid).get_nodes()
            registered, taken = {n.node_id: printable(n.name) for n in nodes}, set(self._names.values())
            for node_id in new:
                name = registered.get(node_id, "")
                self._names[node_id] = name if name and name not in taken else str(node_id)
                taken.add(name)
        return {self.name(node_id): node_id for node_id in node_ids}
