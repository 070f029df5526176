"""`fedcouple server --app DIR`: a user's ServerApp behind the gateway."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from flwr.app import Context, RecordDict
from flwr.app.user_config import UserConfig
from flwr.common.constant import SUPERLINK_NODE_ID

from fedcouple.defence.pipeline import RoundResult
from fedcouple.errors import FedcoupleError
from fedcouple.launch.flower_app import FlowerApp, parse_pairs
from fedcouple.launch.gateway.grid import GatewayGrid
from fedcouple.launch.gateway.hub import Hub
from fedcouple.launch.gateway.service import Gateway
from fedcouple.launch.operation.monitor import monitored
from fedcouple.launch.operation.status import serving
from fedcouple.launch.serving import Deployment
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.resume import resume_point, starting_round
from fedcouple.runs.writer import mark, recording_failure
from fedcouple.strategies.coordinator import Coordinator
from fedcouple.strategies.hosting import hosted_by


class AppHost:
    """Gives an app's strategy a run folder, the clients' names and the operator's decisions.

    Without --out, the folder is settled when the app first turns to its clients. By then it has made its
    strategy, which may name one.
    """

    def __init__(
        self,
        app: FlowerApp,
        changes: UserConfig,
        deployment: Deployment,
        hub: Hub,
        stack: contextlib.ExitStack,
    ) -> None:
        self._app, self._changes, self._deployment = app, changes, deployment
        self._hub, self._stack = hub, stack
        self.coordinator: Coordinator | None = None
        self._proposed: Path | None = None
        self._folder: RunFolder | None = None
        self._lock = threading.Lock()

    def propose(self, run_folder: Path) -> None:
        chosen = self._folder.path if self._folder else self._deployment.out
        if chosen and chosen.resolve() != run_folder.resolve():
            self._hub.say_once(f"The run is recorded in {chosen}, not in the strategy's {run_folder}.")
        self._proposed = self._proposed or run_folder

    def folder(self) -> RunFolder:
        with self._lock:
            if self._folder is None:
                self._folder = self._open()
            return self._folder

    def _open(self) -> RunFolder:
        deployment, earlier = self._deployment, self._deployment.earlier
        name = f"{self._app.id.partition('/')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
        path = deployment.out or self._proposed or Path("runs", name)
        # A strategy resumes from its own folder without being told to.
        if deployment.resume or (not (deployment.out or deployment.origin) and (path / "run.json").exists()):
            _require_same_app(folder := RunFolder(path), self._app)
            if not resume_point(folder):
                self._hub.say("No round is recorded, so the app starts from the beginning.")
        else:
            about: dict[str, Any] = {"simulated": False}
            if earlier:
                number = starting_round(earlier, deployment.origin_round)
                about["origin"] = {"path": str(earlier.path), "round": number}
            folder = RunFolder.create(path, {"strategy": {"name": self._app.id}}, **about)
        self._stack.enter_context(serving(folder))
        deployment.record_in(folder, app=str(self._app.folder), app_id=self._app.id, run_config=self._changes)
        mark(folder, "running")
        self._stack.enter_context(recording_failure(folder.path))
        self._stack.callback(self._release_folder)
        self._oversight = self._stack.enter_context(monitored(folder, self._hub, deployment.receivers))
        self._hub.say(f"Run folder: {folder.path}")
        return folder

    def _release_folder(self) -> None:
        """A failure can be recorded only once the strategy has let go."""
        if self.coordinator:
            self.coordinator.release_folder()

    def adopt(self, coordinator: Coordinator) -> Path | None:
        if self.coordinator:
            self._hub.say_once("Only the app's first strategy is recorded in the run folder.")
            return None
        self.coordinator = coordinator
        path, coordinator.banned_by_operator = self.folder().path, self._hub.banned
        return path

    def name(self, node_id: str) -> str | None:
        member = self._hub.members.get(int(node_id)) if node_id.isdecimal() else None
        return member.name if member else None

    def before_round(self, coordinator: Coordinator) -> None:
        self._oversight.before_round(coordinator)

    def after_round(self, result: RoundResult) -> dict[str, Any]:
        return self._oversight.after_round(result)

    def complete(self) -> Path:
        folder = self.folder()
        if self.coordinator and folder.summary()["status"] != "completed":
            self.coordinator.finish()  # only `start` says by itself that it has ended
        if folder.summary()["status"] != "completed":
            mark(folder, "completed", rounds=0, accuracy=None, banned=sorted(self._hub.banned))
        return folder.path


def _require_same_app(folder: RunFolder, app: FlowerApp) -> None:
    if folder.recorded_settings().keys() != {"strategy"}:
        raise FedcoupleError(f"{folder.path} holds a run of the built-in task, not of an app.")
    if (recorded := folder.about.get("server", {}).get("app_id", app.id)) != app.id:
        raise FedcoupleError(f"{folder.path} holds a run of {recorded}, not of {app.id}.")


@contextlib.contextmanager
def _stopping_at_signals(gateway: Gateway) -> Iterator[None]:
    """An app may wait for replies on threads that it joins as it unwinds, as Flower's legacy server does."""

    def stop(number: int, frame: FrameType | None) -> None:
        gateway.stop()
        signal.default_int_handler(number, frame)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def serve_app(
    app: FlowerApp, pairs: Sequence[str], deployment: Deployment, say: Callable[[str], None]
) -> Path:
    """Returns the run folder when the ServerApp has returned."""
    changes = parse_pairs("--run-config", pairs)
    if earlier := deployment.earlier:
        _require_same_app(earlier, app)
        recorded = earlier.about.get("server", {}).get("run_config", {})
        changes = {key: value for key, value in recorded.items() if key in app.defaults} | changes
    run_config = app.run_config(changes)
    gateway = Gateway(
        deployment.listener,
        deployment.credentials,
        say,
        app_id=app.id,
        version=app.version,
        components=app.components,
        run_config=run_config,
        series_id=deployment.series_id,
    )
    with gateway, _stopping_at_signals(gateway):
        with contextlib.ExitStack() as stack:
            host = AppHost(app, changes, deployment, gateway.hub, stack)
            stack.enter_context(hosted_by(host))
            server_app = app.server_app()
            if deployment.out:
                host.folder()
            grid = GatewayGrid(gateway, max_reply_bytes=deployment.max_reply_bytes, on_use=host.folder)
            context = Context(
                grid.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), run_config, deployment.series_id
            )
            try:
                server_app(grid, context)
            except FedcoupleError:
                raise
            except Exception as error:
                traceback.print_exception(error)
                raise FedcoupleError(f"The ServerApp raised {type(error).__name__}: {error}") from error
            out = host.complete()
        gateway.announce_end()
    return out
