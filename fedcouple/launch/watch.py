"""A client's watch on its server. Asking after the run is also the client's sign of life."""

import contextlib
import math
import ssl
import threading
import time
from collections.abc import Callable
from typing import Self

import httpx
from flwr.common.constant import Status
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.proto.run_pb2 import GetRunRequest

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import ClientCredentials
from fedcouple.launch.health import mark_healthy
from fedcouple.launch.node import fleet_client
from fedcouple.launch.presence import BUILT_IN, CURRENT_RUN, Presence

HEARTBEAT_SECONDS = 4.0
ANSWER_SECONDS = 5.0
WRONG_HOST_CODES = (62, 64)  # OpenSSL's, for a name and an address that the certificate lacks


class ServerWatch:
    """Asks on a thread of its own until its block ends. `patience` is how long the server may be away."""

    def __init__(
        self,
        credentials: ClientCredentials,
        server: Address,
        app_id: str,
        say: Callable[[str], None],
        patience: float = math.inf,
    ) -> None:
        self._credentials, self._server, self._app_id, self._patience = credentials, server, app_id, patience
        self._say, self._last_said = say, ""
        self._fleet = fleet_client(credentials, server, ANSWER_SECONDS)
        self._away_since: float | None = None
        self._has_joined = False
        self._over = threading.Event()
        self._failure: FedcoupleError | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_joined and self._away_since is None and not self._over.is_set():
            with contextlib.suppress(httpx.HTTPError):  # or the round would wait for this client
                self._fleet.DeactivateNode(DeactivateNodeRequest())
        self._over.set()

    def _beat(self) -> None:
        self._ask()
        while not self._over.wait(HEARTBEAT_SECONDS):
            self._ask()

    def is_over(self, wait: float = 0) -> bool:
        """Whether the run has completed. Raises if this client cannot go on."""
        if self._over.wait(wait) and self._failure:
            raise self._failure
        return self._over.is_set()

    def may_work(self) -> bool:
        name, presence = self._credentials.name, self._ask()
        if presence == Presence.IDLE and not self._has_joined:
            self._report(f"Waiting: another process is connected as {name}")
            return False
        if presence:
            self._has_joined = True
            self._report(f"Connected to {self._server} as {name}")
        return bool(presence)

    def _report(self, text: str) -> None:
        if text != self._last_said and not self._over.is_set():
            self._last_said = text
            self._say(text)

    def _ask(self) -> str | None:
        """The client's presence, if the run is under way."""
        try:
            return self._presence()
        except FedcoupleError as failure:
            if not self._over.is_set():
                self._failure = failure
                self._over.set()
            return None

    def _presence(self) -> str | None:
        try:
            run = self._fleet.GetRun(GetRunRequest(run_id=CURRENT_RUN)).run
        except httpx.HTTPError as error:
            reason, now = self._reason(error), time.monotonic()
            self._away_since = since = self._away_since or now
            if now - since >= self._patience:
                raise FedcoupleError(
                    f"The server at {self._server} has been away for {self._patience:g} s ({reason})."
                ) from None
            self._report(f"Waiting for the server at {self._server} ({reason})")
            return None
        self._away_since = None
        if run.fab_id != self._app_id:
            theirs, ours = (
                "the built-in task" if i == BUILT_IN else repr(i[:200]) for i in (run.fab_id, self._app_id)
            )
            raise FedcoupleError(f"{self._server} runs {theirs}, but this client runs {ours}. See --app.")
        mark_healthy()
        if run.status.status == Status.FINISHED:
            self._report("The run has completed.")
            self._over.set()
            return None
        if self._has_joined:
            self._report(f"Connected to {self._server} as {self._credentials.name}")
        return str(run.status.sub_status)

    def _reason(self, error: httpx.HTTPError) -> str:
        """Why the server gave no answer. Raises where waiting would not help."""
        if isinstance(error, httpx.HTTPStatusError):
            reason = error.response.text[:200]
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise FedcoupleError(f"{self._server} refused {self._credentials.name}: {reason}.") from None
            return reason
        _require_trusted(error, self._credentials, self._server)
        return "no answer" if isinstance(error, httpx.TimeoutException) else str(error)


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
