"""The command that takes a deployment back to a clean round."""

import json
from collections.abc import Iterable
from pathlib import Path

from fedcouple.runs.decisions import Action, in_force, read_decisions
from fedcouple.runs.folder import RunFolder


def is_deployment(folder: RunFolder) -> bool:
    """Whether `fedcouple server` made the run. Up to version 0.3 it did not record how it was started."""
    return "server" in folder.about or ("federation" in folder.settings() and not folder.simulated)


def rollback_command(folder: RunFolder, path: Path, number: int | None, clients: Iterable[str]) -> list[str]:
    """Go on from round `number` of the run at `path`, or from the beginning, without `clients`."""
    server = folder.about.get("server", {})
    command = ["fedcouple", "server"]
    command += ["--app", server["app"]] if "app" in server else [str(path / "config.toml")]
    command += ["--credentials", server.get("credentials", "DIR/server")]
    command += ["--listen", server.get("listen", "HOST:PORT")]
    if server.get("max_reply_mb"):
        command += ["--max-reply-mb", str(server["max_reply_mb"])]
    if number is None:  # otherwise the new run takes these over by itself
        for key, value in server.get("run_config", {}).items():
            text = (
                f"'{value}'"
                if isinstance(value, str) and '"' in value
                else json.dumps(value, ensure_ascii=False)
            )
            command += ["--run-config", f"{key}={text}"]
        clients = [*clients, *in_force(read_decisions(folder), Action.BAN)]
    else:
        command += ["--from", str(path), "--from-round", str(number)]
    for client in dict.fromkeys(clients):
        command += ["--exclude", client]
    return [*command, "--out", f"{path}-restarted"]
