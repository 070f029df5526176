"""`fedcouple init`, `enrol`, `revoke`, `server` and `client`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcouple.cli.options import ConfigSource, Out, Overrides, Resume

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp

Parent = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that holds server, client-0, ...")]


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


def server(
    source: ConfigSource,
    folder: Annotated[Path, typer.Option("--credentials", help="DIR/server, from `fedcouple init`.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve clients.")],
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Run the server of a deployment."""
    from fedcouple.cli.progress import Follower, console, print_outcome, print_start
    from fedcouple.launch.address import Address
    from fedcouple.launch.credentials import ServerCredentials
    from fedcouple.launch.server import prepare_job, serve

    address, credentials = Address.parse(listen), ServerCredentials(folder)
    with address.listen() as listener:
        job = prepare_job(source, overrides or [], credentials, out, resume)
        config, enrolled = job.config, len(credentials.enrolled())
        console.print(f"{config.strategy.name} on {config.data.name}: {enrolled} enrolled, in {job.out}")
        print_start(job)
        console.print(f"Listening on {address}")
        with Follower([job.out], config.federation.rounds) as follower:
            serve(job, credentials, listener, console.print, follower.update)
    print_outcome(job.out)


def client(
    source: ConfigSource,
    folder: Annotated[Path, typer.Option("--credentials", help="DIR/client-I, from `fedcouple init`.")],
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server to join.")],
    partition: Annotated[
        int | None, typer.Option(help="Train on this part of the data. For a public set, I by default.")
    ] = None,
    malicious: Annotated[
        bool, typer.Option("--malicious", help="Attack as the attack settings say.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Train for a server until its run ends."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as in a simulation; read when torch loads
    from fedcouple.launch.address import Address
    from fedcouple.launch.client import take_part
    from fedcouple.launch.credentials import ClientCredentials
    from fedcouple.launch.sizing import sized
    from fedcouple.settings import load_config

    address, credentials = Address.parse(server), ClientCredentials(folder)
    config = load_config(source, sized(source, overrides or [], credentials.federation_size))

    def load_app() -> "ClientApp":
        from fedcouple.client.deployed import site_app

        return site_app(config, credentials.index, partition, malicious, typer.echo)

    take_part(load_app, credentials, address, typer.echo)


COMMANDS = [init, enrol, revoke, server, client]
