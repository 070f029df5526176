"""Lets a strategy address clients by name, whichever Flower nodes they are on."""

import time
from collections.abc import Collection
from typing import Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid

from fedcouple.scenario.truth import Scenario
from fedcouple.strategies.exchange import GuardedGrid

FIRST_ID = 2  # Flower keeps 0 and 1 for itself


class ClientPool(Protocol):
    def online(self, left_out: Collection[str]) -> dict[str, int]:
        """The clients that can be sampled now, with their nodes. It must not wait for those left out."""

    def instruction(self, client: str) -> dict[str, str | int]:
        """What a client's ConfigRecord holds beside the round's number."""


class SimulatedClients:
    """Deals the clients over the simulation's nodes. With fewer nodes than clients, some share one."""

    def __init__(self, grid: Grid, scenario: Scenario) -> None:
        # Flower registers its simulated nodes while the ServerApp starts.
        nodes: list[int] = []
        while not nodes or nodes != sorted(grid.get_node_ids()):
            nodes = sorted(grid.get_node_ids())
            time.sleep(0.02)
        self._scenario = scenario
        self._nodes = {client: nodes[index % len(nodes)] for client, index in scenario.indices.items()}
        self._settings = scenario.config.model_dump_json(by_alias=True, exclude={"strategy"})

    def online(self, left_out: Collection[str]) -> dict[str, int]:
        return self._nodes

    def instruction(self, client: str) -> dict[str, str | int]:
        return {"settings": self._settings, "client": self._scenario.indices[client]}


class NamedGrid(GuardedGrid):
    """A grid with one lasting node id for each client's name."""

    def __init__(self, grid: Grid, pool: ClientPool) -> None:
        super().__init__(grid)
        self.left_out: Collection[str] = ()
        self._pool = pool
        self._ids: dict[str, int] = {}
        self._clients: dict[int, tuple[str, int]] = {}  # with the node that each was last seen on

    def get_node_ids(self) -> list[int]:
        ids = []
        for client, node in self._pool.online(self.left_out).items():
            id_ = self._ids.setdefault(client, FIRST_ID + len(self._ids))
            self._clients[id_] = client, node
            if client not in self.left_out:
                ids.append(id_)
        return ids

    def get_nodes(self) -> list[NodeInfo]:
        return [NodeInfo(node_id=id_, name=client) for client, id_ in self._ids.items()]

    def address(self, instruction: Message) -> tuple[int, RecordDict]:
        client, node = self._clients[instruction.metadata.dst_node_id]
        config = ConfigRecord(
            {**instruction.content.config_records["config"], **self._pool.instruction(client)}
        )
        return node, RecordDict({**instruction.content, "config": config})
