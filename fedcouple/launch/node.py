"""Keeps a SuperNode connected to the server until the run ends."""

import ssl
import threading
from collections.abc import Callable

import httpx
from flwr.common.constant import Status
from flwr.proto.run_pb2 import GetRunRequest, RunStatus
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import ClientCredentials
from fedcouple.launch.health import mark_healthy
from fedcouple.launch.presence import CURRENT_RUN, Presence
from fedcouple.launch.processes import Child, Supervisor

ASK_EVERY_SECONDS = 1.0
ANSWER_SECONDS = 5.0
MAX_FAILED_STARTS = 3
WRONG_HOST_CODES = (62, 64)  # OpenSSL's, for a name and an address that the certificate lacks


def fleet_client(credentials: ClientCredentials, server: Address) -> FleetHttpClient:
    return FleetHttpClient(
        f"https://{server}",
        interceptors=[NodeAuthHttpInterceptor(credentials.key, credentials.key.public_key())],
        verify=ssl.create_default_context(cafile=credentials.authority),
        timeout=ANSWER_SECONDS,
    )


def supernode_command(credentials: ClientCredentials, server: str, port: int) -> list[str]:
    return [
        *("flower-supernode", "--superlink", server, "--host", "127.0.0.1", "--port", str(port)),
        *("--root-certificates", str(credentials.authority)),
        *("--auth-supernode-private-key", str(credentials.key_file)),
    ]


def _require_trusted(error: BaseException | None, credentials: ClientCredentials, server: Address) -> None:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if not isinstance(error, ssl.SSLCertVerificationError):
        return
    if error.verify_code in WRONG_HOST_CODES:
        raise FedcoupleError(
            f"The server's certificate is not for {server.host}. "
            "Dial a name that was given to `fedcouple init --host`."
        )
    raise FedcoupleError(
        f"The certificate of {server} fails the check against the CA in {credentials.authority} "
        f"({error.verify_message}). The server and its clients need folders from the same `fedcouple init`."
    )


class NodeKeeper:
    def __init__(
        self, credentials: ClientCredentials, server: Address, port: int, say: Callable[[str], None]
    ) -> None:
        self._credentials = credentials
        self._server = server
        self._port = port
        self._say = say
        self._last_said = ""
        self._node: Child | None = None
        self._node_id = ""
        self._failed_starts = 0

    def keep(self, ready: threading.Event, stop: threading.Event) -> None:
        """Join once `ready` is set. Returns when the run has completed or `stop` is set."""
        with Supervisor() as supervisor, fleet_client(self._credentials, self._server) as fleet:
            was_cut_off = False
            while not stop.is_set():
                status = self._ask(fleet)
                if status is not None and status.status == Status.FINISHED:
                    self._report("The run has completed.")
                    return
                if status is not None:
                    mark_healthy()
                    self._drop_stale_node(status, was_cut_off)
                    if ready.is_set():
                        self._ensure_node(supervisor, status)
                was_cut_off = status is None
                stop.wait(ASK_EVERY_SECONDS)

    def _report(self, text: str) -> None:
        if text != self._last_said:
            self._last_said = text
            self._say(text)

    def _ask(self, fleet: FleetHttpClient) -> RunStatus | None:
        try:
            return fleet.GetRun(GetRunRequest(run_id=CURRENT_RUN)).run.status
        except httpx.HTTPStatusError as error:
            reason = error.response.text[:200]
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise FedcoupleError(f"{self._server} refused {self._credentials.name}: {reason}.") from None
        except httpx.HTTPError as error:
            _require_trusted(error, self._credentials, self._server)
            reason = "no answer" if isinstance(error, httpx.TimeoutException) else str(error)
        self._report(f"Waiting for the server at {self._server} ({reason})")
        return None

    def _drop_stale_node(self, status: RunStatus, was_cut_off: bool) -> None:
        if self._node is None:
            return
        if status.sub_status != Presence.ABSENT:
            self._failed_starts = 0
        # After an outage a SuperNode backs off for up to 20 s, and a new one is quicker.
        given_up = was_cut_off and status.sub_status == Presence.ABSENT
        if status.details != self._node_id or given_up:
            self._node.stop()
            self._node = None
        elif self._node.exit_code is not None:
            self._failed_starts += 1
            if self._failed_starts >= MAX_FAILED_STARTS:
                self._node.require_running()
            self._report("The SuperNode stopped, and is started again.")
            self._node = None

    def _ensure_node(self, supervisor: Supervisor, status: RunStatus) -> None:
        if self._node is not None:
            if status.sub_status != Presence.ABSENT:
                self._report(f"Connected to {self._server} as {self._credentials.name}")
        elif status.sub_status == Presence.IDLE:
            self._report(f"Waiting: another process is connected as {self._credentials.name}")
        else:
            command = supernode_command(self._credentials, str(self._server), self._port)
            self._node = supervisor.start("SuperNode", [*command, "--isolation", "process"])
            self._node_id = status.details
