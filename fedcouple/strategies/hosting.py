"""How `fedcouple server --app` reaches a strategy that the app builds for itself."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fedcouple.defence.pipeline import RoundResult

if TYPE_CHECKING:
    from fedcouple.strategies.coordinator import Coordinator


class Host(Protocol):
    coordinator: Coordinator | None  # of the strategy that it has adopted

    def propose(self, run_folder: Path) -> None:
        """A strategy has been made with this folder."""

    def adopt(self, coordinator: Coordinator) -> Path | None:
        """The folder to record in, for the first strategy that starts."""

    def name(self, node_id: str) -> str | None: ...

    def before_round(self, coordinator: Coordinator) -> None: ...

    def after_round(self, result: RoundResult) -> dict[str, Any]:
        """What to add to the round's line."""


# Not a context variable: Flower and apps call strategies from threads of their own.
_hosts: list[Host] = []


@contextlib.contextmanager
def hosted_by(host: Host) -> Iterator[None]:
    _hosts.append(host)
    try:
        yield
    finally:
        _hosts.remove(host)


def current_host() -> Host | None:
    return _hosts[-1] if _hosts else None


def host_of(coordinator: Coordinator) -> Host | None:
    host = current_host()
    return host if host and host.coordinator is coordinator else None


def client_name(cid: object) -> str:
    """The legacy API has only ids. A host knows whose key each belongs to."""
    host = current_host()
    return (host and host.name(str(cid))) or str(cid)
