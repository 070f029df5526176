"""Sends instructions and collects replies without trusting what the replies say of themselves."""

import secrets
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

TTL_MARGIN = 30.0  # seconds: Flower deletes a reply when its instruction expires, even one that came in time
FASTEST_POLL, SLOWEST_POLL, SWEEP_INTERVAL = 0.005, 0.05, 1.0
UNKNOWN_ERROR = 0  # Flower's code


class ForwardingGrid(Grid):
    """Passes every call on to another grid. Subclasses change the calls that they care about."""

    def __init__(self, grid: Grid) -> None:
        self.inner = grid

    def set_run(self, run: Any) -> None:
        self.inner.set_run(run)

    @property
    def run(self) -> Any:
        return self.inner.run

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self.inner.create_message(*args, **kwargs)

    def get_node_ids(self) -> Iterable[int]:
        return self.inner.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self.inner.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.inner.pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.inner.send_and_receive(messages, timeout=timeout)


def guarded(grid: Grid) -> Grid:
    """Flower's own grids are guarded. Another may do its work in `send_and_receive`, and is left alone."""
    kinds = [kind for kind in type(grid).__mro__ if kind is not Grid]
    return GuardedGrid(grid) if any(kind.__module__.startswith("flwr.") for kind in kinds) else grid


class GuardedGrid(ForwardingGrid):
    """A grid whose `send_and_receive` gives each instruction at most one reply, from the node it went to.

    Flower does not tie a reply to its signer, so each instruction carries a nonce as its group id,
    which every reply copies. Flower also loses a whole batch of replies when one cannot be inflated,
    so they are pulled one by one.
    """

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        instructions, nonces = {}, {}
        for instruction in messages:
            node_id, content = self.address(instruction)
            nonce = f"{instruction.metadata.group_id}#{secrets.token_hex(16)}"
            ttl = None if timeout is None else timeout + TTL_MARGIN
            sent = Message(content, node_id, instruction.metadata.message_type, ttl=ttl, group_id=nonce)
            for id_ in filter(None, self.inner.push_messages([sent])):
                instructions[id_], nonces[id_] = instruction, nonce
        answers = self._collect(nonces, float("inf") if timeout is None else timeout)
        return [
            Message(answers[id_], reply_to=asked) for id_, asked in instructions.items() if id_ in answers
        ]

    def _collect(self, nonces: dict[str, str], timeout: float) -> dict[str, RecordDict | Error]:
        """Asks often for the first missing reply, which is cheap, and now and then for all of them.

        So a node that hangs does not leave the others' replies to expire.
        """
        answers: dict[str, RecordDict | Error] = {}
        swept, pause = time.monotonic(), SLOWEST_POLL
        deadline = swept + timeout
        while True:
            now = time.monotonic()
            sweep = now >= min(swept + SWEEP_INTERVAL, deadline)
            for id_ in [id_ for id_ in nonces if id_ not in answers]:
                asked_at = time.monotonic()
                if (answer := self._pull(id_, nonces[id_])) is not None:
                    answers[id_] = answer
                    continue
                # A grid in memory can be asked more often than one over HTTP.
                pause = min(pause, max(FASTEST_POLL, 20 * (time.monotonic() - asked_at)))
                if not sweep:
                    break
            if len(answers) == len(nonces) or now >= deadline:
                return answers
            if sweep:
                swept = time.monotonic()
            time.sleep(pause)

    def address(self, instruction: Message) -> tuple[int, RecordDict]:
        """Where an instruction goes, and with what."""
        return instruction.metadata.dst_node_id, instruction.content

    def _pull(self, message_id: str, nonce: str) -> RecordDict | Error | None:
        try:
            reply = next(iter(self.inner.pull_messages([message_id])), None)
        except Exception as error:
            return Error(UNKNOWN_ERROR, f"Flower could not read the reply: {type(error).__name__}: {error}")
        if reply is None:
            return None
        if reply.has_error():
            return reply.error
        if reply.metadata.group_id != nonce:
            return Error(UNKNOWN_ERROR, "the reply does not carry its instruction's nonce")
        return reply.content
