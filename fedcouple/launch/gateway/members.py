"""What the gateway knows of one client: whether it is there, and the instruction that it owes a reply to."""

import asyncio
import time
from typing import Protocol

import httpx
from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import PullMessagesResponse
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree

from fedcouple.launch.gateway.signatures import Signature
from fedcouple.launch.gateway.uploads import ReplyRefusedError, Upload, reply_quota
from fedcouple.launch.gateway.upstream import Upstream
from fedcouple.server.channel import Pushed

SILENCE_SECONDS = 30.0  # a SuperNode's heartbeats are at most 22.5 s apart


class Observer(Protocol):
    def presence_changed(self, notice: str) -> None: ...
    def settled(self, instruction_id: str) -> None: ...
    def say(self, notice: str) -> None: ...


class Assignment:
    """An instruction. It is offered until it is answered, so a client that restarts gets it again."""

    def __init__(self, offer: PullMessagesResponse, pushed: Pushed) -> None:
        self.offer = offer
        self.quota = reply_quota(pushed.arrays, pushed.array_bytes)
        self.instruction = message_from_proto(offer.messages_list[0])
        self.id = self.instruction.metadata.message_id
        self._due_at = time.monotonic() + pushed.deadline
        self.object_ids = {node.object_id for node in iterate_object_tree(offer.message_object_trees[0])}
        self.upload: Upload | None = None

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._due_at


class Member:
    def __init__(self, name: str, upstream: Upstream, observer: Observer) -> None:
        self.name = name
        self.upstream = upstream
        self._observer = observer
        self._heard_at = time.monotonic()
        self.present = False  # it has asked for work, and has not left or missed a deadline since
        self.knows_run_ended = False
        self.open_requests = 0
        self.open_polls = 0
        self.assignment: Assignment | None = None
        self.has_work = asyncio.Event()

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > SILENCE_SECONDS

    def hear(self, signature: Signature) -> None:
        self._heard_at = time.monotonic()
        if signature.signed_at > self.upstream.signature.signed_at:
            self.upstream.signature = signature

    def arrive(self) -> None:
        if not self.present:
            self.present = True
            self._observer.presence_changed(f"{self.name} is connected")

    async def leave(self, reason: str) -> None:
        if self.present:
            self.present = False
            self._observer.presence_changed(f"{self.name} {reason}")
        if assignment := self._take_assignment():
            await self._settle(assignment, Error(ErrorCode.NODE_UNAVAILABLE, f"the client {reason}"))

    async def check_clock(self) -> None:
        if self.assignment and self.assignment.is_overdue:
            await self.leave("missed the deadline")
        elif self.is_silent:
            await self.leave("has gone silent")

    async def assign(self, pushed: Pushed) -> None:
        """Fetch the instruction that the ServerApp has just pushed."""
        try:
            while (offer := await self.upstream.pull_instruction()).messages_list:
                if superseded := self._take_assignment():
                    await self._settle(superseded, Error(ErrorCode.NODE_UNAVAILABLE, "the client is late"))
                self.assignment = Assignment(offer, pushed)
                if self.assignment.id == pushed.instruction_id:
                    if self.present:
                        self.has_work.set()
                    else:
                        await self.leave("has disconnected")
                    return
        except httpx.HTTPError as error:
            self._observer.say(f"The SuperLink withheld the instruction for {self.name}: {error!r}")
        self._observer.settled(pushed.instruction_id)

    async def accept(self, upload: Upload) -> None:
        """Pass a complete reply on."""
        if assignment := self._take_assignment():
            try:
                outcome = await asyncio.to_thread(upload.decode)
            except ReplyRefusedError as refusal:
                outcome = self._refusal(str(refusal))
            await self._settle(assignment, outcome)

    async def refuse(self, reason: str) -> None:
        if assignment := self._take_assignment():
            await self._settle(assignment, self._refusal(reason))

    def _refusal(self, reason: str) -> Error:
        self._observer.say(f"Refused a reply from {self.name}: {reason}")
        return Error(ErrorCode.UNKNOWN, reason)

    def _take_assignment(self) -> Assignment | None:
        assignment, self.assignment = self.assignment, None
        self.has_work.clear()
        return assignment

    async def _settle(self, assignment: Assignment, outcome: RecordDict | Error) -> None:
        """Answer in the client's name, with the instruction's metadata: no client speaks for another."""
        try:
            await self.upstream.release(assignment.instruction)
            if not assignment.is_overdue:  # nobody would collect it
                await self.upstream.push_reply(Message(outcome, reply_to=assignment.instruction))
        except Exception as error:  # content that decodes may still fail to encode
            self._observer.say(f"The reply of {self.name} did not reach the SuperLink: {error!r}")
        self._observer.settled(assignment.id)
