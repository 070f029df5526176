"""What a run folder lacks of the rounds that the run did, and why."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby

from fedcouple.defence.verdicts import Outcome
from fedcouple.runs.folder import RunFolder


class Cause(Enum):
    NO_LINE = "The scores and verdicts of {} are missing from rounds.jsonl or inherited.jsonl."
    WITHHELD = (
        "Evidence was withheld in {}: with differential privacy's noise on the aggregate, "
        "nothing is recorded of single updates."
    )
    OVER_LIMIT = "The evidence of {} was deleted to keep the run folder within its limit."
    DAMAGED = "The evidence of {} is damaged."
    NO_FILE = "The evidence of {} is missing from the run folder."


@dataclass(frozen=True)
class Gap:
    cause: Cause
    rounds: list[int]

    def __str__(self) -> str:
        return self.cause.value.format(spans(self.rounds))


def spans(numbers: Sequence[int]) -> str:
    """Rising round numbers for a message: "rounds 3, 7–9"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}–{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return f"round{'s' * (len(numbers) > 1)} {', '.join(parts)}"


def rounds_without_line(folder: RunFolder) -> list[int]:
    last = folder.last_round()  # first, since a live run goes on writing
    return sorted(set(range(1, last + 1)) - {line["round"] for line in folder.rounds()})


def find_gaps(folder: RunFolder, read: Collection[int] | None = None, until: int | None = None) -> list[Gap]:
    """The gaps up to round `until`, by default the last.

    A caller that has gone through `folder.evidence()` passes the rounds that it got as `read`.
    """
    last = folder.last_round() if until is None else until
    lines, files = {line["round"]: line for line in folder.rounds()}, set(folder.numbers_of("evidence"))
    readable = {n for n, _ in folder.evidence(last, skip_damaged=True)} if read is None else set(read)
    first_deleted, last_deleted = folder.about.get("evidence_deleted", (0, 0))
    found = defaultdict(list)
    for number in range(1, last + 1):
        if not (line := lines.get(number)):
            found[Cause.NO_LINE].append(number)
        if number in readable or (line and all(u["verdict"] == Outcome.REJECTED for u in line["updates"])):
            continue
        if number in files:
            cause = Cause.DAMAGED
        elif line and "privacy" in line and not line["coupling"]:
            cause = Cause.WITHHELD
        else:
            cause = Cause.OVER_LIMIT if first_deleted <= number <= last_deleted else Cause.NO_FILE
        found[cause].append(number)
    return [Gap(cause, found[cause]) for cause in Cause if cause in found]
