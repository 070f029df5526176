"""`fedcouple client`: a SuperNode, and the training that this process does for it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from flwr.clientapp import ClientApp

from fedcouple.client import executor
from fedcouple.launch.address import Address, bypass_proxy
from fedcouple.launch.credentials import ClientCredentials
from fedcouple.launch.node import NodeKeeper
from fedcouple.launch.processes import free_port


def take_part(
    load_app: Callable[[], ClientApp],
    credentials: ClientCredentials,
    server: Address,
    say: Callable[[str], None],
) -> None:
    """Train for the server until its run has completed."""
    bypass_proxy("127.0.0.1", server.host)
    port = free_port()
    ready, stop = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1, "node") as thread:
        # The server is asked first, so that a client which loads slowly still hears of the run's end.
        keeping = thread.submit(NodeKeeper(credentials, server, port, say).keep, ready, stop)
        keeping.add_done_callback(lambda _: stop.set())
        try:
            app = load_app()
            ready.set()
            executor.serve(app, port, stop)
        finally:
            stop.set()
        keeping.result()
