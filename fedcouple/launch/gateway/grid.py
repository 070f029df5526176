"""The gateway as a ServerApp sees it."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import NamedTuple

from flwr.app import Message
from flwr.app.message import make_message
from flwr.common.serde import run_from_proto
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.constant import NodeStatus

from fedcouple.launch.gateway.hub import BANNED
from fedcouple.launch.gateway.instructions import Instruction
from fedcouple.launch.gateway.members import unavailable
from fedcouple.launch.gateway.service import Gateway
from fedcouple.launch.gateway.uploads import Quotas
from fedcouple.server.standalone import StandaloneGrid
from fedcouple.strategies.exchange import Ids, wanted

CHECK_SECONDS = 0.25
POLL_SECONDS = 1.0  # for which Flower's loop sleeps after a pull that leaves a reply missing
KEPT_SECONDS = 3600.0  # after its TTL, for a reply that nobody pulls


class _Awaited(NamedTuple):
    reply: Future[Message]
    expires_at: float


class GatewayGrid(StandaloneGrid):
    """Any thread may call it. A reply appears only when all of it has arrived and has been checked.

    deadline: the seconds after which any instruction is withdrawn, if its own TTL is longer.
    on_use: called before each look at the nodes and each push.
    """

    def __init__(
        self,
        gateway: Gateway,
        *,
        deadline: float = math.inf,
        max_reply_bytes: int | None = None,
        on_use: Callable[[], object] = lambda: None,
    ) -> None:
        self._gateway, self._deadline, self._on_use = gateway, deadline, on_use
        self.set_run(run_from_proto(gateway.hub.run))
        self._quotas = Quotas(max_reply_bytes)
        self._awaited: dict[str, _Awaited] = {}
        self._lock, self._just_pushed = threading.Lock(), False

    def get_node_ids(self) -> list[int]:
        return [node.node_id for node in self.get_nodes()]

    def get_nodes(self) -> list[NodeInfo]:
        self._gateway.require_running()
        self._on_use()
        return [
            NodeInfo(node_id=m.node_id, name=m.name, public_key=m.public_key, status=NodeStatus.ONLINE)
            for m in self._gateway.hub.members.values()
            if m.present
        ]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._just_pushed = True
        return self._push(messages, self._deadline)

    def _push(self, messages: Iterable[Message], seconds: float) -> list[str]:
        self._on_use()
        ids = []
        with self._lock:
            now = time.monotonic()
            for forgotten in [id_ for id_, awaited in self._awaited.items() if awaited.expires_at < now]:
                del self._awaited[forgotten]
        for message in messages:
            ttl = message.metadata.ttl
            instruction = Instruction(message, self._quotas.for_reply_to(message), min(ttl, seconds))
            with self._lock:
                self._awaited[instruction.id] = _Awaited(instruction.reply, now + ttl + KEPT_SECONDS)
            self._gateway.assign(instruction)
            ids.append(instruction.id)
        return ids

    def pull_messages(self, reply_to_message_ids: Ids = None, *, message_ids: Ids = None) -> list[Message]:
        """The first pull after a push waits a moment, so that a quick round needs no second one."""
        self._gateway.require_running()
        with self._lock:
            ids = wanted(self._awaited, reply_to_message_ids, message_ids)
            futures = {id_: self._awaited[id_].reply for id_ in ids}
            patience, self._just_pushed = POLL_SECONDS * self._just_pushed, False
        done = wait(futures.values(), patience).done
        with self._lock:
            ready = [id_ for id_ in wanted(self._awaited, ids) if futures[id_] in done]
            replies = [self._awaited.pop(id_).reply.result() for id_ in ready]
        return [self._unless_banned(reply) for reply in replies]

    def _unless_banned(self, reply: Message) -> Message:
        """A ban also stops the reply that was waiting for the rest of its round."""
        hub = self._gateway.hub
        if reply.has_content() and hub.members[reply.metadata.src_node_id].name in hub.banned:
            return make_message(reply.metadata, error=unavailable(BANNED))
        return reply

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        seconds = math.inf if timeout is None else timeout
        ids = self._push(messages, min(seconds, self._deadline))
        with self._lock:
            pending = {self._awaited[id_].reply for id_ in ids}
        end = time.monotonic() + seconds
        while pending and (left := end - time.monotonic()) > 0:
            self._gateway.require_running()
            pending = wait(pending, min(left, CHECK_SECONDS)).not_done
        return self.pull_messages(ids)
