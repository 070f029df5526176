"""`fedcouple client`: answers a server's instructions with the site's own ClientApp, which stays loaded."""

import contextlib
import math
import traceback
from collections.abc import Callable
from functools import partial

import httpx
from flwr.app import Context, Error, Message, RecordDict
from flwr.app.user_config import UserConfig
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.supercore.run import Run

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address, bypass_proxy
from fedcouple.launch.credentials import ClientCredentials
from fedcouple.launch.flower_app import FlowerApp
from fedcouple.launch.node import Mailbox, fleet_client
from fedcouple.launch.presence import BUILT_IN
from fedcouple.launch.watch import ServerWatch
from fedcouple.server.standalone import set_identity

POLL_TIMEOUT = 30.0  # the server holds a request for 20 s
RETRY_SECONDS = 0.5


class Site:
    """What a site runs. `load` may be slow."""

    app_id = BUILT_IN

    def __init__(self, load: Callable[[], ClientApp]) -> None:
        self.load = load
        self.failure: FedcoupleError | None = None
        self._state: tuple[int, RecordDict] | None = None

    def configs(self, run: Run) -> tuple[UserConfig, UserConfig]:
        """The run config and the node config."""
        return {}, {}

    def on_failure(self, error: Exception) -> None:
        """It has one job, so it would fail in every round."""
        self.failure = FedcoupleError(f"Training failed: {error}")

    def respond(self, app: ClientApp, message: Message, run: Run) -> Message:
        node_id = message.metadata.dst_node_id
        set_identity(run.run_id, node_id)
        run_config, node_config = self.configs(run)
        state = self._state[1] if self._state and self._state[0] == run.series_id else RecordDict()
        context = Context(run.run_id, node_id, node_config, state, run_config, series_id=run.series_id)
        try:
            reply = app(message, context)
            if (
                not isinstance(reply, Message)
                or reply.metadata.reply_to_message_id != message.metadata.message_id
            ):
                raise TypeError("A ClientApp must return Message(..., reply_to=message).")
        except Exception as error:
            self.on_failure(error)
            # The text may quote the site's files, so only its kind leaves the site.
            reason = f"the ClientApp raised {type(error).__name__}"
            reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        self._state = run.series_id, context.state
        return reply


class AppSite(Site):
    """A site with its own copy of a Flower app."""

    def __init__(self, app: FlowerApp, node_config: UserConfig, say: Callable[[str], None]) -> None:
        super().__init__(app.client_app)
        self.app_id, self._app, self._node_config, self._say = app.id, app, node_config, say
        self._server_version = app.version

    def configs(self, run: Run) -> tuple[UserConfig, UserConfig]:
        if run.fab_version not in (self._server_version, self._app.version):
            self._server_version = run.fab_version
            self._say(
                f"The server has version {run.fab_version!r} of the app, and this site {self._app.version!r}."
            )
        return self._app.defaults | run.override_config, dict(self._node_config)

    def on_failure(self, error: Exception) -> None:
        """As under Flower, the next message may well succeed."""
        traceback.print_exception(error)

    def respond(self, app: ClientApp, message: Message, run: Run) -> Message:
        kind = message.metadata.message_type
        reply = super().respond(app, message, run)
        self._say(f"{'Failed at' if reply.has_error() else 'Answered'} a {kind!r} message")
        return reply


def take_part(
    site: Site,
    credentials: ClientCredentials,
    server: Address,
    say: Callable[[str], None],
    patience: float = math.inf,
) -> None:
    """Work for the server until its run has completed."""
    bypass_proxy(server.host)
    # The watch starts first, so that a client which loads slowly still hears of the run's end.
    with (
        ServerWatch(credentials, server, site.app_id, say, patience) as watch,
        fleet_client(credentials, server, POLL_TIMEOUT) as fleet,
    ):
        respond, mailbox = partial(site.respond, site.load()), Mailbox(fleet, say)
        while not watch.is_over():
            # The server offers an unanswered instruction again, so one that is cut short is not lost.
            with contextlib.suppress(httpx.HTTPError):
                if watch.may_work():
                    while mailbox.answer_next(respond) and not site.failure and not watch.is_over():
                        pass
            if site.failure:
                raise site.failure
            watch.is_over(wait=RETRY_SECONDS)
