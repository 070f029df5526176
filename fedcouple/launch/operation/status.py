"""Where a run and each of its clients stand, from the run folder alone."""

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from filelock import FileLock, Timeout

from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.verdicts import Outcome
from fedcouple.errors import FedcoupleError
from fedcouple.report.attacks import by_name
from fedcouple.runs.decisions import Action, carried_out, in_force, read_decisions
from fedcouple.runs.folder import Line, RunFolder
from fedcouple.runs.storage import read_json

LIVE_FILE, SERVER_LOCK = "status.json", ".server.lock"
IN_DOUBT = {Outcome.DROPPED: "held", Outcome.DOWN_WEIGHTED: "probation", Outcome.ACCEPTED: "flagged"}


@contextlib.contextmanager
def serving(folder: RunFolder) -> Iterator[None]:
    """Marks the run as served until the block or the process ends."""
    try:
        lock = FileLock(folder.path / SERVER_LOCK, mode=0o600, thread_local=False).acquire(timeout=2)
    except Timeout:
        raise FedcoupleError(f"Another server is running {folder.path}.") from None
    except OSError as error:
        raise FedcoupleError(f"Cannot write to {folder.path}: {error.strerror}.") from error
    with lock:
        yield


def is_served(folder: RunFolder) -> bool:
    try:
        with (folder.path / SERVER_LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@dataclass(frozen=True)
class ClientState:
    state: str = "active"
    reason: str = ""
    since: int | None = None  # the round


def _judged(lines: list[Line]) -> dict[str, ClientState]:
    """By each client's latest update. A missing one clears nobody."""
    found: dict[str, ClientState] = {}
    for line in lines:
        for decision in carried_out([line]):
            if decision.action is not Action.BAN:
                found.pop(decision.client, None)
        for update in line["updates"]:
            outcome, before = Outcome(update["verdict"]), found.get(update["client"], ClientState())
            if outcome is Outcome.REJECTED and before.state in IN_DOUBT.values():
                continue
            if outcome is Outcome.BANNED:
                state = "banned"
            elif "score" in update:
                state = IN_DOUBT[outcome]
            else:
                state = outcome.value if outcome.kept_out else "active"
            since = before.since if state == before.state else line["round"]
            found[update["client"]] = ClientState(
                state, update["reason"], None if state == "active" else since
            )
    return found


def client_states(folder: RunFolder, lines: list[Line]) -> dict[str, ClientState]:
    found, decisions, settings = _judged(lines), read_decisions(folder), folder.recorded_settings()
    if (checkpoint := folder.checkpoint()) and "screen" in checkpoint.defence:
        (screen := Screen()).restore(checkpoint.defence["screen"])
        for client, judged in list(found.items()):
            # The settings of a resume can lift a ban, and only the checkpoint shows that.
            if judged.state == "banned" and client not in screen.banned:
                found[client] = judged if (judged.since or 0) > checkpoint.round else ClientState()
    done = carried_out(lines)
    found |= {d.client: ClientState() for d in decisions if d.action is not Action.BAN and d not in done}
    for client in settings.get("strategy", {}).get("trusted-clients", ()):
        found[str(client)] = ClientState("trusted", "in strategy.trusted-clients")
    for action in (Action.TRUST, Action.BAN):
        for client, decision in in_force(decisions, action).items():
            found[client] = ClientState(action.done, decision.reason, done.get(decision))
    for client in settings.get("federation", {}).get("exclude", ()):
        found[client] = ClientState("excluded", "in federation.exclude")
    return found


def live_state(folder: RunFolder) -> dict[str, Any]:
    return read_json(file) if (file := folder.path / LIVE_FILE).exists() else {}


def status_of(folder: RunFolder) -> dict[str, Any]:
    served, summary, lines, live = is_served(folder), folder.summary(), folder.rounds(), live_state(folder)
    status = summary["status"]
    if status == "running" and "server" in folder.about and not served:
        status = "stopped"
    connected, working = (set(live.get(key, ())) if served else set() for key in ("connected", "working"))
    found, last = client_states(folder, lines), lines[-1] if lines else {}
    clients = [
        {
            "name": name,
            "connected": name in connected,
            "working": name in working,
            **asdict(found.get(name, ClientState())),
        }
        for name in sorted({*found, *live.get("enrolled", ())}, key=by_name)
    ]
    return {
        "status": status,
        "error": summary.get("error"),
        "round": last.get("round", folder.inherited_rounds),
        "rounds": folder.recorded_settings().get("federation", {}).get("rounds"),
        "accuracy": last.get("accuracy"),
        "notices": last.get("notices", []),
        "connected": sorted(connected, key=by_name),
        **{
            s: [c["name"] for c in clients if c["state"] == s]
            for s in ("held", "probation", "banned", "trusted")
        },
        "clients": clients,
        "decisions": [decision.model_dump(mode="json") for decision in read_decisions(folder)],
    }
