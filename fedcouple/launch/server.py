"""`fedcouple server`: a SuperLink on loopback, its ServerApp, and the gateway in front of them."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import httpx

from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.gateway.service import Gateway
from fedcouple.launch.health import mark_healthy
from fedcouple.launch.processes import TUNED, Child, Supervisor, free_port
from fedcouple.launch.sizing import sized
from fedcouple.launch.superlink import APPS
from fedcouple.runs.writer import recording_failure
from fedcouple.server.channel import CHANNEL_VARIABLE, RUN_VARIABLE
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import Job, fresh_folder, prepare

# Clients run their own ClientApp, whichever one this names.
COMPONENTS = APPS | {"serverapp": "fedcouple.server.deployed:app"}
STATUS_SECONDS = 0.5


def prepare_job(
    source: str, overrides: Sequence[str], credentials: ServerCredentials, out: Path | None, resume: bool
) -> Job:
    clients = len(credentials.enrolled())
    if not clients:
        raise FedcoupleError(f"No client is enrolled in {credentials.folder}. Use `fedcouple enrol`.")
    if resume:
        if out is None:
            raise FedcoupleError("--resume needs --out: the folder of the run to continue.")
        clients = Job.read(out).config.federation.clients  # some may have been enrolled or revoked since
    config = checked_config(
        source, sized(source, overrides, clients), simulated=False, resumed=out if resume else None
    )
    known = credentials.enrolled() | credentials.revoked()
    if problems := [
        f"federation.{key}: no client is called {name!r}"
        for key, names in (("exclude", config.federation.exclude), ("pardon", config.federation.pardon))
        for name in names
        if name not in known
    ]:
        raise SettingsError(problems)
    return prepare(config, out or fresh_folder(Path("runs"), config), resume, simulated=False)


def start_superlink(
    supervisor: Supervisor, credentials: ServerCredentials, variables: Mapping[str, str], *options: str
) -> tuple[Child, int]:
    port = free_port()
    command = [
        *("flower-superlink", "--host", "127.0.0.1", "--port", str(port), "--enable-supernode-auth"),
        *("--ssl-ca-certfile", str(credentials.authority), "--ssl-certfile", str(credentials.certificate)),
        *("--ssl-keyfile", str(credentials.key_file), *options),
    ]
    superlink = supervisor.start("SuperLink", command, variables)
    superlink.wait_for_port(port)
    return superlink, port


def serve(
    job: Job,
    credentials: ServerCredentials,
    listener: socket.socket,
    say: Callable[[str], None],
    on_progress: Callable[[], None],
) -> None:
    """Returns when the job has completed. After a failure, clients go on waiting for it to be resumed."""
    with recording_failure(job.out), Supervisor() as supervisor:
        channel_path = supervisor.home / "channel"
        variables = {
            RUN_VARIABLE: str(job.out),
            CHANNEL_VARIABLE: str(channel_path),
            "FLWR_LOG_LEVEL": "WARNING",
        }
        superlink, port = start_superlink(supervisor, credentials, TUNED | variables)
        with Gateway(listener, credentials, port, channel_path, say) as gateway:
            try:
                run_id = gateway.superlink.start_run({}, components=COMPONENTS)
                while not gateway.superlink.has_finished(run_id):
                    gateway.require_running()
                    mark_healthy()
                    on_progress()
                    time.sleep(STATUS_SECONDS)
            except httpx.HTTPError as error:
                raise FedcoupleError(f"The SuperLink failed ({error}):\n{superlink.log_tail()}") from error
            on_progress()
            gateway.announce_end()
