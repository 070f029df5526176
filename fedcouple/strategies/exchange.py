"""Sends instructions and collects replies without trusting what the replies say of themselves."""

import secrets
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.superlink.grid import InMemoryGrid

TTL_MARGIN = 30.0  # seconds: Flower deletes a reply when its instruction expires, even one that came in time
POLL_IN_MEMORY, POLL_OVER_HTTP = 0.005, 0.05


class GuardedGrid(Grid):
    """A grid whose `send_and_receive` gives each instruction at most one reply, from the node it went to.

    Flower does not tie a reply to its signer, so each instruction carries a nonce as its group id,
    which every reply copies. Flower also loses a whole batch of replies when one cannot be inflated,
    so they are pulled one by one.
    """

    def __init__(self, grid: Grid) -> None:
        self.inner = grid
        self._poll = POLL_IN_MEMORY if isinstance(grid, InMemoryGrid) else POLL_OVER_HTTP

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        pending = []
        for instruction in messages:
            node_id, content = self.address(instruction)
            nonce = f"{instruction.metadata.group_id}#{secrets.token_hex(16)}"
            ttl = None if timeout is None else timeout + TTL_MARGIN
            sent = Message(content, node_id, instruction.metadata.message_type, ttl=ttl, group_id=nonce)
            pending += [(instruction, id_, nonce) for id_ in self.inner.push_messages([sent]) if id_]
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        replies = []
        # The round needs all replies, so waiting on one at a time costs nothing and keeps polling cheap.
        for instruction, message_id, nonce in pending:
            while (answer := self._pull(message_id, nonce)) is None and time.monotonic() < deadline:
                time.sleep(self._poll)
            if answer is not None:
                replies.append(Message(answer, reply_to=instruction))
        return replies

    def address(self, instruction: Message) -> tuple[int, RecordDict]:
        """Where an instruction goes, and with what."""
        return instruction.metadata.dst_node_id, instruction.content

    def _pull(self, message_id: str, nonce: str) -> RecordDict | Error | None:
        try:
            reply = next(iter(self.inner.pull_messages([message_id])), None)
        except Exception as error:
            return Error(
                ErrorCode.UNKNOWN, f"Flower could not read the reply: {type(error).__name__}: {error}"
            )
        if reply is None:
            return None
        if reply.has_error():
            return reply.error
        if reply.metadata.group_id != nonce:
            return Error(ErrorCode.UNKNOWN, "the reply does not carry its instruction's nonce")
        return reply.content

    def set_run(self, run: Any) -> None:
        self.inner.set_run(run)

    @property
    def run(self) -> Any:
        return self.inner.run

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self.inner.create_message(*args, **kwargs)

    def get_node_ids(self) -> Iterable[int]:
        return self.inner.get_node_ids()

    def get_nodes(self) -> Iterable[NodeInfo]:
        return self.inner.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.inner.pull_messages(message_ids)
