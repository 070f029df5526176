"""`fedcouple server CONFIG`: the built-in task's rounds behind the gateway."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from fedcouple import __version__
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.launch.gateway.grid import GatewayGrid
from fedcouple.launch.gateway.service import Gateway
from fedcouple.launch.operation.monitor import monitored
from fedcouple.launch.operation.status import serving
from fedcouple.launch.presence import BUILT_IN
from fedcouple.launch.serving import Deployment
from fedcouple.launch.sizing import sized
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.writer import recording_failure
from fedcouple.server.checks import checked_config
from fedcouple.server.deployed import DeployedClients
from fedcouple.server.jobs import Job, fresh_folder, prepare
from fedcouple.server.loop import run_job

COMPONENTS = {"serverapp": "fedcouple.server.app:app", "clientapp": "fedcouple.client.app:app"}


def prepare_job(source: str, overrides: Sequence[str], deployment: Deployment) -> Job:
    credentials, out, earlier = deployment.credentials, deployment.out, deployment.earlier
    if earlier and "app" in earlier.about.get("server", {}):
        raise FedcoupleError(f"{earlier.path} is a run of a Flower app. Go on with it by --app.")
    # Some may have been enrolled or revoked since an earlier run began.
    clients = Job.read(earlier.path).config.federation.clients if earlier else len(credentials.enrolled())
    config = checked_config(
        source, sized(source, overrides, clients), simulated=False, resumed=out if deployment.resume else None
    )
    known = credentials.enrolled() | credentials.revoked()
    if problems := [
        f"federation.{key}: no client is called {name!r}"
        for key, names in (("exclude", config.federation.exclude), ("pardon", config.federation.pardon))
        for name in names
        if name not in known
    ]:
        raise SettingsError(problems)
    out = out or fresh_folder(Path("runs"), config)
    job = prepare(config, out, deployment.resume, deployment.origin, deployment.origin_round, simulated=False)
    deployment.record_in(RunFolder(job.out))
    return job


def serve(
    job: Job, deployment: Deployment, say: Callable[[str], None], on_progress: Callable[[], None]
) -> None:
    """Returns when the job has completed. After a failure, clients go on waiting for it to be resumed."""
    logging.getLogger("flwr").setLevel(logging.ERROR)  # the command reads the run folder instead
    folder = RunFolder(job.out)
    gateway = Gateway(
        deployment.listener,
        deployment.credentials,
        say,
        app_id=BUILT_IN,
        version=__version__,
        components=COMPONENTS,
        run_config={},
        series_id=deployment.series_id,
    )
    with serving(folder), gateway:
        with (
            recording_failure(job.out),
            monitored(folder, gateway.hub, deployment.receivers, on_progress) as oversight,
        ):
            grid = GatewayGrid(
                gateway, deadline=job.config.federation.deadline, max_reply_bytes=deployment.max_reply_bytes
            )
            clients = DeployedClients(job, gateway.attendance, oversight, say)
            run_job(grid, job, clients, overseer=clients)
        on_progress()
        gateway.announce_end()
