"""The enrolled clients as a whole, and the gateway's end of the channel to the ServerApp."""

import asyncio
import contextlib
import functools
from collections.abc import Callable

import httpx
from starlette.exceptions import HTTPException

from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.gateway.members import Member
from fedcouple.launch.gateway.signatures import Signature
from fedcouple.launch.gateway.upstream import Upstream
from fedcouple.server import channel


class Hub:
    def __init__(
        self,
        credentials: ServerCredentials,
        http: httpx.AsyncClient,
        register: Callable[[str, bytes], int],
        say: Callable[[str], None],
    ) -> None:
        self._credentials = credentials
        self._http = http
        self._register = register
        self._say = say
        self.say_once = functools.lru_cache(maxsize=256)(say)
        self._names: dict[bytes, str] = {}
        self._revoked: set[bytes] = set()
        self._members: dict[bytes, Member] = {}
        self._registering = asyncio.Lock()
        self._server_app: asyncio.StreamWriter | None = None
        self.run_ended = False

    async def identify(self, signature: Signature) -> Member:
        key = signature.public_key
        if key in self._revoked:
            raise HTTPException(401, "this client's key has been revoked")
        if key not in self._names:
            raise HTTPException(401, "unknown key: this client is not enrolled with this server")
        name = self._names[key]
        signature.verify()
        if key not in self._members:
            async with self._registering:
                if key not in self._members:
                    node_id = await asyncio.to_thread(self._register, name, key)
                    self._members[key] = Member(name, Upstream(self._http, node_id, signature), self)
        self._members[key].hear(signature)
        return self._members[key]

    async def reload_keys(self) -> None:
        try:
            enrolled, revoked = await asyncio.to_thread(
                lambda: (self._credentials.enrolled(), self._credentials.revoked())
            )
        except OSError as error:
            self.say_once(f"Cannot read the clients' keys, so the last list stands: {error}")
            return
        self._revoked = set(revoked.values())
        names = {key: name for name, key in enrolled.items() if key not in self._revoked}
        changed, self._names = names != self._names, names
        for key, member in list(self._members.items()):
            if key not in names:
                await member.leave("has been revoked")
        if changed:
            self._send_attendance()

    async def check_clocks(self) -> None:
        for member in list(self._members.values()):
            await member.check_clock()

    @property
    def everyone_knows_run_ended(self) -> bool:
        return all(
            member.knows_run_ended or member.is_silent or key not in self._names
            for key, member in list(self._members.items())
        )

    async def serve_server_app(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._server_app = writer
        self._send_attendance()
        # Python 3.11 prints a traceback for a stream handler that ends by cancellation.
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.CancelledError):
            async for text in reader:
                match event := channel.decode(text):
                    case channel.Pushed():
                        await self._assign(event)
                    case channel.Notice():
                        self.say(event.text)

    async def _assign(self, pushed: channel.Pushed) -> None:
        for member in self._members.values():
            if member.upstream.node.node_id == pushed.node_id:
                await member.assign(pushed)
                return

    def _send(self, event: channel.Event) -> None:
        if self._server_app and not self._server_app.is_closing():
            self._server_app.write(channel.encode(event))

    def _send_attendance(self) -> None:
        present = {m.name: m.upstream.node.node_id for m in self._members.values() if m.present}
        self._send(channel.Attendance(enrolled=list(self._names.values()), present=present))

    def presence_changed(self, notice: str) -> None:
        self.say(notice)
        self._send_attendance()

    def settled(self, instruction_id: str) -> None:
        self._send(channel.Settled(instruction_id=instruction_id))

    def say(self, notice: str) -> None:
        if not self.run_ended:
            self._say(notice)
