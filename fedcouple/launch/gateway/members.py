"""What the gateway knows of one client: whether it is there, and the instructions that it owes replies to."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Callable

from flwr.app import Error
from flwr.common.constant import ErrorCode

from fedcouple.launch.gateway.instructions import Instruction
from fedcouple.launch.gateway.uploads import ReplyRefusedError, Upload

SILENCE_SECONDS = 30.0  # a stock SuperNode's heartbeats are at most 22.5 s apart


class Member:
    def __init__(self, name: str, public_key: bytes, say: Callable[[str], None]) -> None:
        self.name, self.public_key, self._say = name, public_key, say
        # The same after a restart, for apps that keep records by node id. Flower reserves the lowest.
        self.node_id = int.from_bytes(hashlib.sha256(public_key).digest()[:8]) >> 2 | 1 << 62
        self._heard_at = float("-inf")
        self.present = False  # it has asked for work, and has not left or missed a deadline since
        self.knows_run_ended = False
        self.open_requests = 0
        self.open_polls = 0
        self.has_work = asyncio.Event()
        self._owed: deque[Instruction] = deque()

    @property
    def instruction(self) -> Instruction | None:
        """The one on offer. Like Flower's nodes, a client works through them in order."""
        return self._owed[0] if self._owed else None

    @property
    def is_busy(self) -> bool:
        return bool(self._owed)

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > SILENCE_SECONDS

    def hear(self) -> None:
        self._heard_at = time.monotonic()

    def arrive(self) -> None:
        if not self.present:
            self.present = True
            self._say(f"{self.name} is connected")

    def leave(self, reason: str) -> None:
        if self.present:
            self.present = False
            self._say(f"{self.name} {reason}")
        self.withdraw(reason)

    def withdraw(self, reason: str) -> None:
        while self._owed:
            self._take().answer(unavailable(reason))

    def check_clock(self) -> None:
        if self._owed and self._owed[0].is_overdue:
            self._take().answer(unavailable("missed the deadline"))
            if not self._owed:
                self.leave("missed the deadline")
        elif self.is_silent:
            self.leave("has gone silent")

    def assign(self, instruction: Instruction) -> None:
        self._owed.append(instruction)
        self.has_work.set()

    async def accept(self, upload: Upload) -> None:
        """Hand a complete reply to the ServerApp."""
        instruction = self._take()
        try:
            instruction.answer(await asyncio.to_thread(upload.decode))
        except ReplyRefusedError as refusal:
            instruction.answer(self._refusal(str(refusal)))

    def refuse(self, reason: str) -> None:
        if self._owed:
            self._take().answer(self._refusal(reason))

    def _refusal(self, reason: str) -> Error:
        self._say(f"Refused a reply from {self.name}: {reason}")
        return Error(ErrorCode.UNKNOWN, reason)

    def _take(self) -> Instruction:
        instruction = self._owed.popleft()
        if not self._owed:
            self.has_work.clear()
        return instruction


def unavailable(reason: str) -> Error:
    return Error(ErrorCode.NODE_UNAVAILABLE, f"the client {reason}")
