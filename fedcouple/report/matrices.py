"""The data of the verdicts' map and lists, and of the confusion matrix."""

from collections import Counter
from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from fedcouple.defence.verdicts import Outcome
from fedcouple.report.attacks import by_name
from fedcouple.report.record import Record
from fedcouple.runs.gaps import spans
from fedcouple.runs.storage import read_json

# For a whole page. Past these the map covers fewer rounds, and gives only the most common reasons.
MAX_CELLS, MAX_REASON_CHARACTERS = 250_000, 1_500_000
MAX_ROWS, MAX_SPANS_CHARACTERS = 2000, 200  # of each list on a whole page, and of each row's rounds
LET_IN = "let in, though the audit names it"
KINDS = [*(outcome.value for outcome in Outcome), LET_IN]


def clients_of(record: Record) -> list[str]:
    """The named first, then any other true attackers, then the rest."""
    malicious = set(record.truth["malicious"] if record.truth else ())
    seen = {update["client"] for line in record.lines for update in line["updates"]}
    seen |= {verdict.client for verdicts in record.audit.replay.values() for verdict in verdicts}
    return sorted(seen, key=lambda c: (c not in record.under_attack, c not in malicious, by_name(c)))


def _mapped_lines(record: Record, cells: int) -> list[dict[str, Any]]:
    """As many rounds as fit: around the attack's start, or else the last."""
    fit = max(1, cells // max(1, *(len(line["updates"]) for line in record.lines)))
    start = int((record.numbers < record.onset).sum()) - fit // 4 if record.onset else len(record.lines)
    start = max(0, min(start, len(record.lines) - fit))
    return record.lines[start : start + fit]


def _verdicts(record: Record, line: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each update's client, kind and reason."""
    # Without a score, a replayed verdict only repeats the reason for an earlier ban.
    scored = {v.client: v.reason for v in record.audit.replay.get(line["round"], ()) if v.score is not None}
    for update in line["updates"]:
        client, kind, reason = update["client"], update["verdict"], update["reason"]
        if record.is_named(client, line["round"]) and not Outcome(kind).kept_out:
            kind, reason = LET_IN, scored.get(client) or reason
        yield client, kind, reason


def verdict_lists(record: Record, clients: list[str], share: float) -> dict[str, dict[str, Any]]:
    """The verdicts that kept an update out, and the others that have something to say.

    A row is a client, the rounds in which it got the same verdict for the same reason, and those two.
    """
    rounds: dict[tuple[str, str, str], list[int]] = {}
    for line in record.lines:
        for client, kind, reason in _verdicts(record, line):
            if reason or kind != Outcome.ACCEPTED:
                rounds.setdefault((client, kind, reason), []).append(line["round"])
    place, limit = {c: at for at, c in enumerate(clients)}, int(MAX_ROWS * share)
    lists: dict[str, dict[str, Any]] = {name: {"rows": [], "unlisted": 0} for name in ("kept_out", "let_in")}
    # Bans come first, so that the limit cuts them last.
    for key in sorted(rounds, key=lambda key: (key[1] != Outcome.BANNED, place[key[0]])):
        client, kind, reason = key
        listed = lists["kept_out" if kind != LET_IN and Outcome(kind).kept_out else "let_in"]
        if len(listed["rows"]) < limit:
            listed["rows"].append((client, shorten(spans(rounds[key]), MAX_SPANS_CHARACTERS), kind, reason))
        else:
            listed["unlisted"] += len(rounds[key])
    return lists


def verdict_map(record: Record, clients: list[str], share: float) -> dict[str, Any] | None:
    """For each round, three numbers an update: its client, its kind and its reason."""
    if not (clients and record.lines):
        return None
    lines, place = _mapped_lines(record, int(MAX_CELLS * share)), {c: at for at, c in enumerate(clients)}
    first = lines[0]["round"]
    rounds: list[list[tuple[int, int, str]]] = [[] for _ in range(first, lines[-1]["round"] + 1)]
    for line in lines:  # a round whose line is lost stays blank
        cells = [(place[client], KINDS.index(kind), why) for client, kind, why in _verdicts(record, line)]
        rounds[line["round"] - first] = cells
    reasons, room = {"": 0}, MAX_REASON_CHARACTERS * share
    for reason, _ in Counter(cell[2] for cells in rounds for cell in cells if cell[2]).most_common():
        if (room := room - len(reason)) > 0:
            reasons[reason] = len(reasons)
    return {
        "first": first,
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
    if not content["cells"]:  # the task has no single class an example
        return None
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
