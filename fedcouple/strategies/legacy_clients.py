"""An app's own ClientManager, seen without the banned."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.criterion import Criterion

from fedcouple.strategies.hosting import client_name

Draw = Callable[[Iterable[str], int], Sequence[str]]


@dataclass
class _NotBanned(Criterion):
    banned: Collection[str]
    other: Criterion | None

    def select(self, client: ClientProxy) -> bool:
        return client_name(client.cid) not in self.banned and (
            self.other is None or self.other.select(client)
        )


class EligibleClients(ClientManager):
    """The manager still samples, unless there is a `draw`. Nobody waits for the banned to come back."""

    PATIENCE = 86400  # seconds, as in Flower's own manager

    def __init__(self, manager: ClientManager, banned: Collection[str], draw: Draw | None) -> None:
        self._manager, self._banned, self._draw = manager, banned, draw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def __len__(self) -> int:
        return self.num_available()

    def _banned_connected(self) -> int:
        return sum(client_name(cid) in self._banned for cid in list(self._manager.all()))

    def _needed(self, count: int) -> int:
        """How many must be connected for `count` to be, with the banned counted whether they are or not."""
        return max(0, count - len(self._banned) + self._banned_connected())

    def num_available(self) -> int:
        return self._manager.num_available() - self._banned_connected()

    def register(self, client: ClientProxy) -> bool:
        return self._manager.register(client)

    def unregister(self, client: ClientProxy) -> None:
        self._manager.unregister(client)

    def all(self) -> dict[str, ClientProxy]:
        return {
            cid: proxy
            for cid, proxy in list(self._manager.all().items())
            if client_name(cid) not in self._banned
        }

    def wait_for(self, num_clients: int, timeout: int = PATIENCE) -> bool:
        return self._manager.wait_for(self._needed(num_clients), timeout)

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
        **more: Any,
    ) -> list[ClientProxy]:
        minimum = num_clients if min_num_clients is None else min_num_clients
        if self._manager.num_available() < self._needed(minimum):
            self.wait_for(minimum)
        allowed = _NotBanned(self._banned, criterion)
        proxies = {client_name(cid): proxy for cid, proxy in self.all().items() if allowed.select(proxy)}
        if self._draw:
            return [proxies[client] for client in self._draw(proxies, num_clients)]
        seats = min(num_clients, len(proxies))
        chosen = self._manager.sample(seats, self._needed(minimum), allowed, **more)
        return [proxy for proxy in chosen if client_name(proxy.cid) not in self._banned]
