"""A grid with no SuperLink behind it: instructions go straight to whatever runs the ClientApp."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from fedcouple.server.standalone import FIRST_NODE, StandaloneGrid
from fedcouple.strategies.exchange import Ids, wanted

Deliver = Callable[[list[Message]], Future[list[Message]]]


class DirectGrid(StandaloneGrid):
    """Hands `deliver` the instructions in even cohorts of at most `cohort`, in the order given."""

    def __init__(self, nodes: int, deliver: Deliver, cohort: int = 1, *, in_process: bool = False) -> None:
        self.in_process = in_process  # whether the clients train in the ServerApp's process
        self._nodes, self._deliver, self._cohort = nodes, deliver, cohort
        self._ids = map(str, itertools.count())
        self._pending: dict[str, tuple[Message, Future[list[Message]], int]] = {}

    def get_node_ids(self) -> range:
        return range(FIRST_NODE, FIRST_NODE + self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = list(zip(messages, self._ids, strict=False))
        cohorts = -(-len(pushed) // self._cohort)
        for members in (pushed[first::cohorts] for first in range(cohorts)):
            replies = self._deliver([message for message, _ in members])
            self._pending |= {id_: (message, replies, at) for at, (message, id_) in enumerate(members)}
        return [id_ for _, id_ in pushed]

    def pull_messages(self, reply_to_message_ids: Ids = None, *, message_ids: Ids = None) -> list[Message]:
        arrived = []
        for id_ in wanted(self._pending, reply_to_message_ids, message_ids):
            if self._pending[id_][1].done():
                message, replies, at = self._pending.pop(id_)
                if error := replies.exception():
                    arrived.append(Message(Error(ErrorCode.UNKNOWN, str(error)), reply_to=message))
                else:
                    arrived.append(replies.result()[at])
        return arrived

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ids = self.push_messages(messages)
        wait({self._pending[id_][1] for id_ in ids}, timeout)
        replies = self.pull_messages(ids)
        for id_ in self._pending.keys() & ids:
            self._pending.pop(id_)[1].cancel()
        return replies
