"""`fedcouple status`, `ban`, `pardon` and `trust`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The server's run folder.")]
Clients = Annotated[list[str], typer.Argument(metavar="CLIENT...", help="The names of their keys.")]
Note = Annotated[str, typer.Option(help="Why. It is recorded with the time and your user name.")]


def status(
    run: Run, as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False
) -> None:
    """Show a run's round, and who is connected, held, on probation or banned, and why."""
    from fedcouple.launch.operation.status import status_of
    from fedcouple.runs.folder import RunFolder

    found = status_of(RunFolder(run))
    typer.echo(json.dumps(found, indent=2) if as_json else "\n".join(_described(found)))


def _described(found: dict[str, Any]) -> list[str]:
    clients = found["clients"]
    head = f"{found['status'].capitalize()}: round {found['round']}"
    head += f" of {found['rounds']}" if found["rounds"] else ""
    head += "" if found["accuracy"] is None else f", accuracy {found['accuracy']:.4f}"
    lines = [f"{head}. {len(found['connected'])} of {len(clients)} clients are connected."]
    lines += filter(None, [found["error"], *found["notices"]])
    width = max((len(client["name"]) for client in clients), default=0)
    for client in clients:
        link = "working" if client["working"] else "connected" if client["connected"] else "absent"
        why = (f"since round {client['since']}: " if client["since"] else "") + client["reason"]
        lines.append(f"{client['name']:<{width}}  {link:<9}  {client['state']:<9}  {why}".rstrip())
    return ["".join(c if c.isprintable() else " " for c in line) for line in lines]


def _decide(run: Path, verb: str, clients: list[str], note: str) -> None:
    from fedcouple.launch.operation.deciding import decide
    from fedcouple.launch.operation.status import is_served
    from fedcouple.runs.decisions import Action
    from fedcouple.runs.folder import RunFolder

    decide(folder := RunFolder(run), action := Action(verb), clients, note)
    when = "at once" if action is Action.BAN else "from the next round"
    when = when if is_served(folder) else "when the run is resumed"
    typer.echo(f"{action.done.capitalize()} {', '.join(clients)}. It takes effect {when}.")


def ban(run: Run, clients: Clients, note: Note = "") -> None:
    """Keep clients out of a deployment's run, on a running server too."""
    _decide(run, "ban", clients, note)


def pardon(run: Run, clients: Clients, note: Note = "") -> None:
    """Lift a ban, a hold or your trust. The clients are judged anew, with a clean record."""
    _decide(run, "pardon", clients, note)


def trust(run: Run, clients: Clients, note: Note = "") -> None:
    """Accept clients' updates as they are, without judging or bounding them."""
    _decide(run, "trust", clients, note)


COMMANDS = [status, ban, pardon, trust]
