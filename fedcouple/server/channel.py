"""What the ServerApp and the gateway tell each other over a Unix socket, a JSON object to a line."""

import select
import socket
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

# In the ServerApp's environment: the path of the socket, and the run folder.
CHANNEL_VARIABLE = "FEDCOUPLE_GATEWAY_CHANNEL"
RUN_VARIABLE = "FEDCOUPLE_RUN"


class Pushed(BaseModel):
    """From the ServerApp: the SuperLink holds an instruction, with a model of this size."""

    node_id: int
    instruction_id: str
    deadline: float  # seconds from now
    arrays: int
    array_bytes: int


class Notice(BaseModel):
    """From the ServerApp: something for the operator to read."""

    text: str


class Settled(BaseModel, extra="forbid"):
    """From the gateway: the SuperLink holds all that will ever come of this instruction."""

    instruction_id: str


class Attendance(BaseModel):
    """From the gateway, at every change."""

    enrolled: list[str]
    present: dict[str, int]  # name to node id


Event = Pushed | Notice | Settled | Attendance
decode = TypeAdapter[Event](Event).validate_json


def encode(event: Event) -> bytes:
    return event.model_dump_json().encode() + b"\n"


class GatewayChannel:
    """The ServerApp's end."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(path))
        self._unread = b""
        self.attendance: Attendance | None = None
        self.unsettled: dict[str, int] = {}  # instruction id to node id

    def send(self, event: Pushed | Notice) -> None:
        if isinstance(event, Pushed):
            self.unsettled[event.instruction_id] = event.node_id
        self._socket.sendall(encode(event))

    def catch_up(self, wait: float = 0) -> None:
        """Take in what the gateway has said, waiting up to `wait` seconds for it to say anything."""
        while select.select([self._socket], [], [], wait)[0]:
            wait = 0
            try:
                received = self._socket.recv(1 << 16)
            except ConnectionError:
                received = b""
            if not received:
                # Not an Exception: that would count as one bad reply, and the round would be recorded.
                raise SystemExit("The gateway has stopped.")
            *lines, self._unread = (self._unread + received).split(b"\n")
            for event in map(decode, lines):
                if isinstance(event, Attendance):
                    self.attendance = event
                elif isinstance(event, Settled):
                    self.unsettled.pop(event.instruction_id, None)
