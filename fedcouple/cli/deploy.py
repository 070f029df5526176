"""`fedcouple init`, `enrol`, `revoke`, `server` and `client`."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcouple.cli import operate
from fedcouple.cli.options import Out, Overrides, Resume
from fedcouple.errors import FedcoupleError

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp

    from fedcouple.launch.serving import Deployment

Parent = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that holds server, client-0, ...")]
Source = Annotated[
    str | None, typer.Argument(metavar="[CONFIG]", help="A TOML file or a preset, for the built-in task.")
]
App = Annotated[
    Path | None, typer.Option("--app", metavar="DIR", help="Run this Flower app in place of a CONFIG.")
]
PAIRS = "'KEY=VALUE ...'"


def init(
    parent: Parent,
    clients: Annotated[int, typer.Option(help="How many clients to make keys for.")],
    hosts: Annotated[
        list[str], typer.Option("--host", metavar="NAME", help="The name or address that clients will dial.")
    ],
) -> None:
    """Make the TLS certificate and the clients' keys for a deployment."""
    from fedcouple.launch.credentials import create_credentials

    create_credentials(parent, clients, hosts)
    names = "client-0" if clients == 1 else f"client-0 to client-{clients - 1}"
    typer.echo(f"Wrote server and {names} in {parent}. Hand each site its own folder and no other.")


def enrol(
    parent: Parent, name: Annotated[str | None, typer.Option(help="By default the next client-I.")] = None
) -> None:
    """Add a client to a deployment. A running server admits it within seconds."""
    from fedcouple.launch.credentials import ServerCredentials

    typer.echo(f"Wrote {ServerCredentials(parent / 'server').enrol(parent, name)}")


def revoke(parent: Parent, name: Annotated[str, typer.Argument(help="The client's name.")]) -> None:
    """Refuse a client's key from now on. A running server drops it within seconds."""
    from fedcouple.launch.credentials import ServerCredentials

    ServerCredentials(parent / "server").revoke(name)
    typer.echo(f"Revoked {name}.")


def _require_one_kind(
    source: str | None, app: Path | None, of_task: dict[str, object], of_app: dict[str, object]
) -> None:
    if (source is None) == (app is None):
        raise FedcoupleError("Give either a CONFIG, for the built-in task, or --app DIR.")
    for option, value in (of_task if app else of_app).items():
        if value:
            raise FedcoupleError(f"{option} goes with {'a CONFIG, not with --app' if app else '--app'}.")


def _use_one_thread() -> None:
    """As in a simulation. NumPy and torch read it as they load."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def server(
    folder: Annotated[Path, typer.Option("--credentials", help="DIR/server, from `fedcouple init`.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve clients.")],
    source: Source = None,
    overrides: Overrides = None,
    app: App = None,
    run_config: Annotated[
        list[str] | None, typer.Option(metavar=PAIRS, help="Change the app's run config, as `flwr run` does.")
    ] = None,
    out: Out = None,
    resume: Resume = False,
    origin: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Start from this run's model. Its bans stand."),
    ] = None,
    origin_round: Annotated[
        int | None,
        typer.Option("--from-round", help="The round of that run to go back to. By default its last."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="CLIENT", help="Ban this client from the start.")
    ] = None,
    alert_command: Annotated[
        str | None,
        typer.Option(
            envvar="FEDCOUPLE_ALERT_COMMAND", help="Run this for each alert, with JSON on its input."
        ),
    ] = None,
    alert_webhook: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="FEDCOUPLE_ALERT_WEBHOOK", help="POST each alert here."),
    ] = None,
    max_reply_mb: Annotated[
        int | None, typer.Option(min=1, help="The quota for a reply, in place of twice the model.")
    ] = None,
) -> None:
    """Run the server of a deployment."""
    _require_one_kind(source, app, {"--set": overrides}, {"--run-config": run_config})
    if source:
        _use_one_thread()
    from fedcouple.launch.address import Address
    from fedcouple.launch.credentials import ServerCredentials
    from fedcouple.launch.operation.alerts import command_receiver, webhook_receiver
    from fedcouple.launch.serving import Deployment

    address, credentials = Address.parse(listen), ServerCredentials(folder)
    receivers = [command_receiver(alert_command)] if alert_command else []
    receivers += [webhook_receiver(alert_webhook)] if alert_webhook else []
    with address.listen() as listener:
        deployment = Deployment(
            credentials,
            address,
            listener,
            out,
            resume,
            origin,
            origin_round,
            exclude or (),
            max_reply_mb,
            receivers,
        )
        if app:
            _serve_app(app, run_config or [], deployment)
        else:
            _serve_task(str(source), overrides or [], deployment)


def _serve_task(source: str, overrides: list[str], deployment: Deployment) -> None:
    from fedcouple.cli.progress import Follower, console, print_outcome, print_start
    from fedcouple.launch.server import prepare_job, serve
    from fedcouple.runs.folder import RunFolder

    job = prepare_job(source, overrides, deployment)
    config, enrolled = job.config, len(deployment.credentials.enrolled())
    console.print(f"{config.strategy.name} on {config.data.name}: {enrolled} enrolled, in {job.out}")
    print_start(job)
    console.print(f"Listening on {deployment.address}")
    with Follower([job.out], config.federation.rounds - RunFolder(job.out).inherited_rounds) as follower:
        serve(job, deployment, console.print, follower.update)
    print_outcome(job.out)


def _serve_app(folder: Path, run_config: list[str], deployment: Deployment) -> None:
    from fedcouple.launch.flower_app import FlowerApp
    from fedcouple.launch.own_app import serve_app
    from fedcouple.runs.folder import RunFolder

    app = FlowerApp(folder)
    typer.echo(f"{app.id} {app.version}: {len(deployment.credentials.enrolled())} enrolled")
    typer.echo(f"Listening on {deployment.address}")
    run = RunFolder(serve_app(app, run_config, deployment, typer.echo))
    if banned := run.summary()["banned"]:
        typer.echo(f"Banned: {', '.join(banned)}")
    if not run.rounds():
        typer.echo(
            "The app has completed. It used no strategy of fedcouple's, so no round was screened or recorded."
        )
        return
    from fedcouple.report.page import closing_report  # loads Matplotlib

    if page := closing_report(run.path):
        typer.echo(f"Report: {page}")


def client(
    folder: Annotated[Path, typer.Option("--credentials", help="DIR/client-I, from `fedcouple init`.")],
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server to join.")],
    source: Source = None,
    partition: Annotated[
        int | None, typer.Option(help="Train on this part of the data. For a public set, I by default.")
    ] = None,
    malicious: Annotated[
        bool, typer.Option("--malicious", help="Attack as the attack settings say.")
    ] = False,
    overrides: Overrides = None,
    app: App = None,
    node_config: Annotated[
        list[str] | None, typer.Option(metavar=PAIRS, help="The app's node config, as a SuperNode takes it.")
    ] = None,
    patience: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="Exit 1 when the server is away this long. By default, wait."
        ),
    ] = None,
) -> None:
    """Train for a server until its run ends."""
    of_task = {"--set": overrides, "--partition": partition is not None, "--malicious": malicious}
    _require_one_kind(source, app, dict(of_task), {"--node-config": node_config})
    if source:
        _use_one_thread()
    from fedcouple.launch.address import Address
    from fedcouple.launch.client import AppSite, Site, take_part
    from fedcouple.launch.credentials import ClientCredentials
    from fedcouple.launch.flower_app import FlowerApp, parse_pairs
    from fedcouple.launch.sizing import sized
    from fedcouple.settings import load_config

    address, credentials = Address.parse(server), ClientCredentials(folder)

    def load_task() -> ClientApp:
        from fedcouple.client.deployed import site_app

        return site_app(config, credentials.index, partition, malicious, typer.echo)

    if app:
        share = {"partition-id": credentials.index, "num-partitions": credentials.federation_size}
        site: Site = AppSite(
            FlowerApp(app), share | parse_pairs("--node-config", node_config or []), typer.echo
        )
    else:
        config = load_config(str(source), sized(str(source), overrides or [], credentials.federation_size))
        site = Site(load_task)
    take_part(site, credentials, address, typer.echo, math.inf if patience is None else patience)


COMMANDS = [init, enrol, revoke, server, client, *operate.COMMANDS]
