"""Lets a strategy address clients by name, whichever Flower nodes they are on."""

import time
from collections.abc import Collection, Iterable
from typing import Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid

from fedcouple.config import Config
from fedcouple.scenario.truth import Scenario
from fedcouple.server.direct_grid import DirectGrid
from fedcouple.server.standalone import FIRST_NODE
from fedcouple.strategies.exchange import GuardedGrid


class ClientPool(Protocol):
    def online(self, left_out: Collection[str]) -> dict[str, int]:
        """The clients that can be sampled now, with their nodes. It must not wait for those left out."""

    def instruction(self, client: str) -> dict[str, str | int]:
        """What a client's ConfigRecord holds beside the round's number."""


def client_settings(config: Config) -> str:
    """The settings as a simulated client gets them."""
    return config.model_dump_json(by_alias=True, exclude={"strategy"})


class SimulatedClients:
    """Deals the clients over the simulation's nodes. With fewer nodes than clients, some share one."""

    def __init__(self, grid: Grid, scenario: Scenario) -> None:
        # Flower registers its simulated nodes while the ServerApp starts.
        nodes = list(grid.get_node_ids()) if isinstance(grid, DirectGrid) else []
        while not nodes or nodes != sorted(grid.get_node_ids()):
            nodes = sorted(grid.get_node_ids())
            time.sleep(0.02)
        self._scenario = scenario
        self._nodes = {client: nodes[index % len(nodes)] for client, index in scenario.indices.items()}
        self._settings = client_settings(scenario.config)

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
            id_ = self._ids.setdefault(client, FIRST_NODE + len(self._ids))
            self._clients[id_] = client, node
            if client not in self.left_out:
                ids.append(id_)
        return ids

    def get_nodes(self) -> list[NodeInfo]:
        return [NodeInfo(node_id=id_, name=client) for client, id_ in self._ids.items()]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        if not isinstance(self.inner, DirectGrid):
            return super().send_and_receive(messages, timeout=timeout)
        # Only our own ClientApp can answer there, so replies need neither nonces nor polling.
        asked, sent = list(messages), []
        for at, instruction in enumerate(asked):
            node, content = self.address(instruction)
            sent.append(Message(content, node, instruction.metadata.message_type, group_id=str(at)))
        return [
            Message(r.error if r.has_error() else r.content, reply_to=asked[int(r.metadata.group_id)])
            for r in self.inner.send_and_receive(sent, timeout=timeout)
        ]

    def address(self, instruction: Message) -> tuple[int, RecordDict]:
        client, node = self._clients[instruction.metadata.dst_node_id]
        config = ConfigRecord({**instruction.content["config"], **self._pool.instruction(client)})  # type: ignore[dict-item]
        return node, RecordDict({**instruction.content, "config": config})
