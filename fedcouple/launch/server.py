"""`fedcouple server`: a SuperLink on loopback, its ServerApp, and the gateway in front of them."""

from collections.abc import Mapping

from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.processes import Child, Supervisor, free_port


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
