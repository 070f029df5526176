"""Checks and records what an operator decides, also when a run is rolled back."""

import getpass
from collections.abc import Collection, Iterable

from fedcouple.errors import FedcoupleError
from fedcouple.launch.operation.status import client_states, live_state
from fedcouple.report.rollback import is_deployment
from fedcouple.runs import ledger
from fedcouple.runs.decisions import (
    MAX_NOTE_LENGTH,
    Action,
    Decision,
    in_force,
    read_decisions,
    record_decisions,
)
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import share


def _user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        return ""


def require_known(clients: Iterable[str], known: Collection[str]) -> None:
    if unknown := [client for client in clients if client not in known]:
        raise FedcoupleError(f"No client is called {', '.join(map(repr, unknown))}.")


def decide(folder: RunFolder, action: Action, clients: list[str], note: str) -> None:
    if not is_deployment(folder):
        raise FedcoupleError(
            f"{folder.path} is not a run of `fedcouple server`, so nothing would act on this."
        )
    if len(note) > MAX_NOTE_LENGTH or not note.isprintable():
        raise FedcoupleError(f"A note is one line of at most {MAX_NOTE_LENGTH} printable characters.")
    found = client_states(folder, folder.rounds())
    require_known(clients, {*found, *live_state(folder).get("enrolled", ())})
    for client in clients:
        if action is not Action.BAN and client in found and found[client].state == "excluded":
            raise FedcoupleError(f"{client} is in federation.exclude. Resume the run without that setting.")
    record_decisions(folder, [Decision(action=action, client=c, note=note, user=_user()) for c in clients])


def require_deployment(origin: RunFolder) -> None:
    if not is_deployment(origin):
        raise FedcoupleError(
            f"{origin.path} is not a run of `fedcouple server`, so its evidence is about other clients."
        )


def decisions_to_keep(origin: RunFolder) -> list[Decision]:
    """A roll-back undoes rounds, but not what was learnt in them of who must stay out."""
    decisions = read_decisions(origin)
    banned = in_force(decisions, Action.BAN)
    return decisions + [
        Decision(action=Action.BAN, client=client, note=f"as in {origin.path.name}: {s.reason}", user=_user())
        for client, s in client_states(origin, origin.rounds()).items()
        if s.state == "banned" and client not in banned
    ]


def keep_privacy_charges(origin: RunFolder, folder: RunFolder) -> None:
    """The models of the undone rounds were sent out all the same."""
    if (charges := origin.path / ledger.FILE).exists():
        share(charges, folder.path / ledger.FILE)


def exclude(folder: RunFolder, clients: Iterable[str]) -> None:
    banned = in_force(read_decisions(folder), Action.BAN)
    bans = [
        Decision(action=Action.BAN, client=client, note="named by --exclude", user=_user())
        for client in dict.fromkeys(clients)
        if client not in banned
    ]
    record_decisions(folder, bans)
