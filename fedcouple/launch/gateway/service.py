"""Runs the gateway on a thread beside the ServerApp."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import uvicorn
from flwr.app.user_config import UserConfig
from flwr.common.constant import Status
from flwr.common.serde import user_config_to_proto
from flwr.proto.run_pb2 import Run, RunStatus
from flwr.supercore.constant import TaskType

from fedcouple.launch.bundle import bundle
from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.gateway.fleet import fleet_app
from fedcouple.launch.gateway.hub import Hub
from fedcouple.launch.gateway.instructions import Instruction
from fedcouple.server.quorum import Attendance
from fedcouple.server.standalone import set_identity

TICK_SECONDS = 0.25
TICKS_PER_RELOAD = 4
DEAF_SECONDS = 5.0
FAREWELL_SECONDS = 10.0


def new_id() -> int:
    return 1 + secrets.randbits(62)


class Gateway:
    """Serves one run on `listener` until its block ends. It opens no other socket.

    A client keeps its node state for as long as `series_id` stays the same.
    """

    def __init__(
        self,
        listener: socket.socket,
        credentials: ServerCredentials,
        say: Callable[[str], None],
        *,
        app_id: str,
        version: str,
        components: Mapping[str, str],
        run_config: UserConfig,
        series_id: int,
    ) -> None:
        self._listener = listener
        # Accepted sockets inherit this. Without it, each small answer waits for a delayed acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        fab = bundle(components, run_config, app_id, version)
        run = Run(
            run_id=new_id(),
            series_id=series_id,
            fab_id=app_id,
            fab_version=version,
            fab_hash=fab.hash_str,
            override_config=user_config_to_proto(run_config),
            status=RunStatus(status=Status.RUNNING),
            primary_task_type=TaskType.SERVER_APP,
        )
        set_identity(run.run_id)
        self.hub = Hub(credentials, run, fab, say)
        settings = uvicorn.Config(
            fleet_app(self.hub),
            ssl_certfile=credentials.certificate,
            ssl_keyfile=credentials.key_file,
            http="h11",  # the other parser puts no limit on the size of headers
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="critical",
            timeout_keep_alive=30,  # longer than between two heartbeats, which so need no new handshake
            timeout_graceful_shutdown=0,
        )
        self._server = uvicorn.Server(settings)

    async def _keep_house(self) -> None:
        checked_at = time.monotonic()
        while True:
            for _ in range(TICKS_PER_RELOAD):
                await asyncio.sleep(TICK_SECONDS)
                self.hub.check_members(was_deaf=time.monotonic() - checked_at > DEAF_SECONDS)
                checked_at = time.monotonic()
            await self.hub.reload_keys()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            housekeeping = tasks.create_task(self._keep_house())
            await self._server.serve([self._listener])
            housekeeping.cancel()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = ThreadPoolExecutor(1, "gateway")
        self._serving = self._thread.submit(self._run_loop)
        return self

    def require_running(self) -> None:
        # Not an Exception: that would count as one bad reply, and the round would be recorded.
        if self._server.should_exit:
            raise SystemExit("The server is stopping.")
        if self._serving.done():
            raise SystemExit(f"The gateway has stopped: {self._serving.exception()!r}")

    def attendance(self) -> Attendance:
        self.require_running()
        return self.hub.attendance()

    def assign(self, instruction: Instruction) -> None:
        self.require_running()
        self._loop.call_soon_threadsafe(self.hub.assign, instruction)

    def announce_end(self) -> None:
        """Stay long enough for the clients to hear that the run has completed."""
        self._loop.call_soon_threadsafe(self.hub.end_run)
        deadline = time.monotonic() + FAREWELL_SECONDS
        while time.monotonic() < deadline and not self.hub.everyone_knows_run_ended:
            time.sleep(0.05)

    def stop(self) -> None:
        """Threads that wait for replies give up."""
        self._server.should_exit = True

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._thread.shutdown()
