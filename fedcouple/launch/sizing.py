"""Fits settings to the number of clients that hold credentials."""

from collections.abc import Sequence

from fedcouple.config import Federation
from fedcouple.settings import parse_overrides, preset_names, read_source

CLIENTS, SEATS = "federation.clients", "federation.per-round"


def sized(source: str, overrides: Sequence[str], enrolled: int) -> list[str]:
    """The overrides, after ones that give `enrolled` clients and no more seats than that.

    A number of clients that the user wrote stands. A preset's is that of the paper's simulation.
    """
    written, (changes, _) = read_source(source), parse_overrides(overrides)
    if source in preset_names():
        written.pop(CLIENTS, None)
    clients = (written | changes).get(CLIENTS, enrolled)
    seats = written.get(SEATS, Federation().per_round)
    if not (isinstance(clients, int) and isinstance(seats, int) and min(clients, seats) > 0):
        return list(overrides)  # the schema will say what is wrong
    return [f"{CLIENTS}={clients}", f"{SEATS}={min(seats, clients)}", *overrides]
