"""An operator's bans, pardons and trust: commands append them to a run folder, and its server reads them."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from enum import StrEnum

from pydantic import BaseModel, Field, ValidationError

from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import Line, RunFolder

FILE = "decisions.jsonl"
MAX_NOTE_LENGTH = 2000


class Action(StrEnum):
    BAN = "ban"
    PARDON = "pardon"
    TRUST = "trust"

    @property
    def done(self) -> str:
        return {"ban": "banned", "pardon": "pardoned", "trust": "trusted"}[self]


class Decision(BaseModel, frozen=True):
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    action: Action
    client: str
    note: str = ""
    user: str = ""

    @property
    def reason(self) -> str:
        return f"{self.action.done} by the operator" + (f": {self.note}" if self.note else "")


def read_decisions(folder: RunFolder) -> list[Decision]:
    file = folder.path / FILE
    try:
        *lines, _unfinished = file.read_bytes().split(b"\n") if file.exists() else [b""]
    except OSError as error:
        raise FedcoupleError(f"Cannot read {file}: {error.strerror}.") from error
    decisions = []
    for place, text in enumerate(lines, 1):
        try:
            decisions.append(Decision.model_validate_json(text))
        except ValidationError:
            raise FedcoupleError(
                f"Line {place} of {file} is damaged. Delete it to go on without it."
            ) from None
    return decisions


def record_decisions(folder: RunFolder, decisions: Iterable[Decision]) -> None:
    """One appending write, so that operators who decide at the same moment lose nothing."""
    file = folder.path / FILE
    content = b"".join(decision.model_dump_json().encode() + b"\n" for decision in decisions)
    try:
        with open(file, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
            log.seek(0)
            if (earlier := log.read()) and not earlier.endswith(b"\n"):  # a full disk cut the last one short
                log.truncate(earlier.rfind(b"\n") + 1)
            log.write(content)
            log.flush()
            os.fsync(log.fileno())
    except OSError as error:
        raise FedcoupleError(f"Cannot write {file}: {error.strerror}.") from error


def in_force(decisions: Iterable[Decision], action: Action) -> dict[str, Decision]:
    """The clients whose latest decision is `action`."""
    latest = {decision.client: decision for decision in decisions}
    return {client: decision for client, decision in latest.items() if decision.action is action}


def carried_out(lines: Iterable[Line]) -> dict[Decision, int]:
    """Each decision that a round has followed, with the first such round."""
    return {Decision(**entry): line["round"] for line in lines for entry in line.get("decisions", ())}


def trusted_clients(folder: RunFolder) -> list[str]:
    return list(in_force(read_decisions(folder), Action.TRUST))
