"""Runs the gateway on a thread of the server's launcher."""

import asyncio
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import uvicorn
from flwr.proto.control_pb2 import RegisterNodeRequest

from fedcouple.errors import FedcoupleError
from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.gateway import upstream
from fedcouple.launch.gateway.fleet import fleet_app
from fedcouple.launch.gateway.hub import Hub
from fedcouple.launch.superlink import SuperLink

TICK_SECONDS = 0.25
TICKS_PER_RELOAD = 4
FAREWELL_SECONDS = 10.0


class Gateway:
    """Serves `listener` until its block ends. The ServerApp connects to the Unix socket `channel_path`."""

    def __init__(
        self,
        listener: socket.socket,
        credentials: ServerCredentials,
        superlink_port: int,
        channel_path: Path,
        say: Callable[[str], None],
    ) -> None:
        self._listener = listener
        # Accepted sockets inherit this. Without it, each small answer waits for a delayed acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._channel = socket.create_server(str(channel_path), family=socket.AF_UNIX)
        self.superlink = SuperLink(superlink_port, credentials.authority)
        self._http = upstream.connect(superlink_port, credentials.authority)
        self._hub = Hub(credentials, self._http, self._register, say)
        settings = uvicorn.Config(
            fleet_app(self._hub),
            ssl_certfile=credentials.certificate,
            ssl_keyfile=credentials.key_file,
            http="h11",  # the other parser puts no limit on the size of headers
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="critical",
            timeout_graceful_shutdown=0,
        )
        self._server = uvicorn.Server(settings)

    def _register(self, name: str, public_key: bytes) -> int:
        request = RegisterNodeRequest(name=name, public_key=public_key)
        return int(self.superlink.control.RegisterNode(request).node_id)

    async def _keep_house(self) -> None:
        while not self._server.should_exit:
            for _ in range(TICKS_PER_RELOAD):
                await asyncio.sleep(TICK_SECONDS)
                await self._hub.check_clocks()
            await self._hub.reload_keys()

    async def _serve(self) -> None:
        await self._hub.reload_keys()
        channel = await asyncio.start_unix_server(self._hub.serve_server_app, sock=self._channel)
        async with self._http, asyncio.TaskGroup() as tasks:
            housekeeping = tasks.create_task(self._keep_house())
            await self._server.serve([self._listener])
            housekeeping.cancel()
        channel.close()

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1, "gateway")
        self._serving = self._thread.submit(lambda: asyncio.run(self._serve()))
        return self

    def require_running(self) -> None:
        if self._serving.done():
            raise FedcoupleError(f"The gateway stopped: {self._serving.exception()!r}")

    def announce_end(self) -> None:
        """Stay long enough for the clients to hear that the run has completed."""
        self._hub.run_ended = True
        deadline = time.monotonic() + FAREWELL_SECONDS
        while time.monotonic() < deadline and not self._hub.everyone_knows_run_ended:
            time.sleep(0.05)

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self._thread.shutdown()
