"""The data of the verdict map and of the confusion matrix."""

from collections import Counter
from typing import Any

from fedcouple.defence.verdicts import Outcome
from fedcouple.report.attacks import by_name
from fedcouple.report.record import Record
from fedcouple.runs.storage import read_json

# For a whole page. Past these the map covers fewer rounds, and gives only the most common reasons.
MAX_CELLS, MAX_REASON_CHARACTERS = 250_000, 1_500_000
LET_IN = "let in, though the audit names it"
KINDS = [*(outcome.value for outcome in Outcome), LET_IN]


def clients_of(record: Record) -> list[str]:
    """The named first, then any other true attackers, then the rest."""
    malicious = set(record.truth["malicious"] if record.truth else ())
    seen = {update["client"] for line in record.lines for update in line["updates"]}
    return sorted(seen, key=lambda c: (c not in record.under_attack, c not in malicious, by_name(c)))


def _mapped_lines(record: Record, cells: int) -> list[dict[str, Any]]:
    """As many rounds as fit: around the attack's start, or else the last."""
    fit = max(1, cells // max(1, *(len(line["updates"]) for line in record.lines)))
    start = int((record.numbers < record.onset).sum()) - fit // 4 if record.onset else len(record.lines)
    start = max(0, min(start, len(record.lines) - fit))
    return record.lines[start : start + fit]


def verdict_map(record: Record, clients: list[str], share: float) -> dict[str, Any] | None:
    """For each round, three numbers an update: its client, its kind and its reason."""
    if not clients:
        return None
    lines, place = _mapped_lines(record, int(MAX_CELLS * share)), {c: at for at, c in enumerate(clients)}
    rounds = []
    for line in lines:
        replayed = {v.client: v for v in record.audit.replay.get(line["round"], ()) if v.outcome.kept_out}
        cells = []
        for update in line["updates"]:
            client, kind, reason = update["client"], update["verdict"], update["reason"]
            if record.is_named(client, line["round"]) and not Outcome(kind).kept_out:
                kind, reason = LET_IN, replayed[client].reason if client in replayed else reason
            cells.append((place[client], KINDS.index(kind), reason))
        rounds.append(cells)
    reasons, room = {"": 0}, MAX_REASON_CHARACTERS * share
    for reason, _ in Counter(cell[2] for cells in rounds for cell in cells if cell[2]).most_common():
        if (room := room - len(reason)) > 0:
            reasons[reason] = len(reasons)
    return {
        "first": lines[0]["round"],
        "kinds": KINDS,
        "reasons": list(reasons),
        "rounds": [
            [n for at, kind, why in cells for n in (at, kind, reasons.get(why, 0))] for cells in rounds
        ],
    }


def confusion(record: Record) -> dict[str, Any] | None:
    if not (file := record.folder.path / "confusion.json").exists():
        return None
    content = read_json(file)
    classes = max(len(record.audit.classes or ()), *(max(cell[:2]) + 1 for cell in content["cells"]))
    place = {c: at for at, c in enumerate(record.classes_shown(classes))}
    held: Counter[int] = Counter()
    for label, _, count in content["cells"]:
        held[label] += count
    return {
        "round": content["round"],
        "total": classes,
        "names": [record.name_of(c) for c in place],
        "held": [held[c] for c in place],
        "cells": [[place[a], place[b], count] for a, b, count in content["cells"] if {a, b} <= place.keys()],
    }
