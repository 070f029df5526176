"""Flower's grid, kept in step with the gateway."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedcouple.server.channel import GatewayChannel, Pushed


class GatedGrid(Grid):
    """Tells the gateway of each instruction at once, and pulls a reply only when all of it has arrived."""

    def __init__(self, grid: Grid, channel: GatewayChannel, deadline: float) -> None:
        self._grid = grid
        self._channel = channel
        self.deadline = deadline

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        ids = list(self._grid.push_messages(messages))
        for message, instruction_id in zip(messages, ids, strict=False):
            arrays = [array for record in message.content.array_records.values() for array in record.values()]
            if instruction_id:
                pushed = Pushed(
                    node_id=message.metadata.dst_node_id,
                    instruction_id=instruction_id,
                    deadline=self.deadline,
                    arrays=len(arrays),
                    array_bytes=sum(len(array.data) for array in arrays),
                )
                self._channel.send(pushed)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._channel.catch_up()
        settled = [message_id for message_id in message_ids if message_id not in self._channel.unsettled]
        return self._grid.pull_messages(settled) if settled else []

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        ids = list(self.push_messages(messages))
        start = time.monotonic()
        while self._channel.unsettled.keys() & ids and (
            timeout is None or time.monotonic() - start < timeout
        ):
            self._channel.catch_up(wait=0.05)
        return self.pull_messages(ids)

    @property
    def run(self) -> Run:
        return self._grid.run

    def set_run(self, run: Run) -> None:
        self._grid.set_run(run)

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._grid.create_message(*args, **kwargs)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()
