"""Sends instructions and collects replies without trusting what the replies say of themselves."""

import secrets
import time
from collections.abc import Collection, Iterable
from typing import Any

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedcouple.strategies.combinations import is_flowers

FASTEST_POLL, SLOWEST_POLL, SWEEP_INTERVAL = 0.005, 0.05, 1.0

type Ids = Iterable[str] | None


def wanted(known: Collection[str], *filters: Ids) -> list[str]:
    """What a pull asks for: Flower has two names for its filter, and none means all."""
    asked = next((ids for ids in filters if ids is not None), known)
    return [id_ for id_ in dict.fromkeys(asked) if id_ in known]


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
        return self.inner.get_nodes() if isinstance(self.inner, Grid) else ()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(messages)

    def pull_messages(self, *args: Any, **kwargs: Any) -> Iterable[Message]:
        return self.inner.pull_messages(*args, **kwargs)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.inner.send_and_receive(messages, timeout=timeout)


class LoopGrid(ForwardingGrid):
    """For Flower's loop, which pushes a round's instructions and then polls once a second, unguarded.

    Here the push makes the whole exchange, and gives the ids of the instructions that were answered.
    """

    def __init__(self, grid: Grid, timeout: float) -> None:
        # Only Flower's own grids are guarded: another may do its work in `send_and_receive`.
        needs_guard = any(is_flowers(kind) for kind in type(grid).__mro__ if kind is not Grid)
        super().__init__(GuardedGrid(grid) if needs_guard else grid)
        self._timeout, self._replies = timeout, dict[str, Message]()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        instructions = list(messages)
        for instruction in instructions:
            instruction.metadata.__dict__["_message_id"] = secrets.token_hex(16)  # as Flower's grids do
        replies = self.inner.send_and_receive(instructions, timeout=self._timeout)
        answered = {reply.metadata.reply_to_message_id: reply for reply in replies}
        self._replies |= answered
        return list(answered)

    def pull_messages(self, reply_to_message_ids: Ids = None, *, message_ids: Ids = None) -> list[Message]:
        return [self._replies.pop(id_) for id_ in wanted(self._replies, reply_to_message_ids, message_ids)]


class GuardedGrid(ForwardingGrid):
    """A grid whose `send_and_receive` gives each instruction at most one reply, from the node it went to.

    Flower lets any node answer any instruction, so each carries a nonce as its group id, which every
    reply copies. Flower also loses a whole batch of replies when one cannot be inflated, so they are
    pulled one by one.
    """

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        instructions, sent = {}, {}
        for instruction in messages:
            node_id, content = self.address(instruction)
            nonce = f"{instruction.metadata.group_id}#{secrets.token_hex(16)}"
            message = Message(
                content, node_id, instruction.metadata.message_type, ttl=timeout, group_id=nonce
            )
            for id_ in filter(None, self.inner.push_messages([message])):
                instructions[id_], sent[id_] = instruction, message.metadata
        answers = self._collect(sent, float("inf") if timeout is None else timeout)
        return [
            Message(answers[id_], reply_to=asked) for id_, asked in instructions.items() if id_ in answers
        ]

    def _collect(self, sent: dict[str, Metadata], timeout: float) -> dict[str, RecordDict | Error]:
        """Asks often for the first missing reply, which is cheap, and now and then for all of them.

        Flower sends no error for a node that has left, so such a sweep also looks who is still there.
        """
        answers: dict[str, RecordDict | Error] = {}
        swept, pause = time.monotonic(), SLOWEST_POLL
        deadline = swept + timeout
        while True:
            now = time.monotonic()
            sweep = now >= min(swept + SWEEP_INTERVAL, deadline)
            present = set(self.inner.get_node_ids() if sweep else ())
            for id_ in [id_ for id_ in sent if id_ not in answers]:
                asked_at = time.monotonic()
                if (answer := self._pull(id_, sent[id_].group_id)) is not None:
                    answers[id_] = answer
                    continue
                # A grid in memory can be asked more often than one over HTTP.
                pause = min(pause, max(FASTEST_POLL, 20 * (time.monotonic() - asked_at)))
                if not sweep:
                    break
                if sent[id_].dst_node_id not in present:
                    answers[id_] = Error(ErrorCode.NODE_UNAVAILABLE, "the client has disconnected")
            if len(answers) == len(sent) or now >= deadline:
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
