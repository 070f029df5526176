"""The enrolled clients as a whole. Only the gateway's thread changes them; any may look."""

import asyncio
import functools
from collections.abc import Callable, Mapping

from flwr.proto.fab_pb2 import Fab
from flwr.proto.run_pb2 import Run
from starlette.exceptions import HTTPException

from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.gateway.instructions import Instruction
from fedcouple.launch.gateway.members import Member, unavailable
from fedcouple.launch.gateway.signatures import Signature
from fedcouple.server.quorum import Attendance

BANNED = "is banned by the operator"


class Hub:
    def __init__(
        self, credentials: ServerCredentials, run: Run, fab: Fab, say: Callable[[str], None]
    ) -> None:
        self.run, self.fab = run, fab
        self.run_ended = False
        self.banned: Mapping[str, str] = {}  # by the operator, with the reason
        self.members: Mapping[int, Member] = {}  # by node id, with those revoked since the start
        self._credentials, self._say = credentials, say
        self.say_once = functools.lru_cache(maxsize=256)(say)
        self._enrolled: Mapping[bytes, Member] = {}
        self._admit(*self._read_keys())

    def identify(self, signature: Signature) -> Member:
        if signature.public_key in self._revoked:
            raise HTTPException(401, "this client's key has been revoked")
        if (member := self._enrolled.get(signature.public_key)) is None:
            raise HTTPException(401, "unknown key: this client is not enrolled with this server")
        signature.verify()
        member.hear()
        return member

    def _read_keys(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        return self._credentials.enrolled(), self._credentials.revoked()

    async def reload_keys(self) -> None:
        try:
            self._admit(*await asyncio.to_thread(self._read_keys))
        except OSError as error:
            self.say_once(f"Cannot read the clients' keys, so the last list stands: {error}")

    def _admit(self, enrolled: Mapping[str, bytes], revoked: Mapping[str, bytes]) -> None:
        self._revoked, before = set(revoked.values()), self._enrolled
        self._enrolled = {
            key: before.get(key) or Member(name, key, self.say)
            for name, key in enrolled.items()
            if key not in self._revoked
        }
        self.members = {**self.members, **{member.node_id: member for member in self._enrolled.values()}}
        for key in before.keys() - self._enrolled.keys():
            before[key].leave("has been revoked")
            before[key].has_work.set()  # so that it asks again, and is told

    def check_members(self, *, was_deaf: bool) -> None:
        """`was_deaf`: the server stood still, so the silence since the last check is not the clients'."""
        for member in self._enrolled.values():
            if was_deaf and member.present:
                member.hear()
            if member.name in self.banned:
                member.withdraw(BANNED)
            member.check_clock()

    def assign(self, instruction: Instruction) -> None:
        member = self.members.get(instruction.node_id)
        if member is None or not member.present:
            instruction.answer(unavailable("is not connected"))
        elif member.name in self.banned:
            instruction.answer(unavailable(BANNED))
        else:
            member.assign(instruction)

    def attendance(self) -> Attendance:
        members = self._enrolled.values()
        return Attendance(
            enrolled=[member.name for member in members],
            present={member.name: member.node_id for member in members if member.present},
            busy={member.name for member in members if member.is_busy},
        )

    def end_run(self) -> None:
        self.run_ended = True
        for member in self._enrolled.values():
            member.withdraw("was not needed any more")
            member.has_work.set()

    @property
    def everyone_knows_run_ended(self) -> bool:
        return all(member.knows_run_ended or member.is_silent for member in self._enrolled.values())

    def say(self, notice: str) -> None:
        if not self.run_ended:
            self._say(notice)
