"""Flower's grid, kept in step with the gateway."""

import time
from collections.abc import Iterable

from flwr.app import Message
from flwr.serverapp import Grid

from fedcouple.server.channel import GatewayChannel, Pushed
from fedcouple.strategies.exchange import ForwardingGrid


class GatedGrid(ForwardingGrid):
    """Tells the gateway of each instruction at once, and pulls a reply only when all of it has arrived."""

    def __init__(self, grid: Grid, channel: GatewayChannel, deadline: float) -> None:
        super().__init__(grid)
        self._channel = channel
        self.deadline = deadline

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        ids = list(self.inner.push_messages(messages))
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
        return self.inner.pull_messages(settled) if settled else []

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
