"""A round as a line of rounds.jsonl, and a run's lines as its summary."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.runs.folder import Line


def update_entry(verdict: Verdict) -> dict[str, Any]:
    entry = {
        "client": verdict.client,
        "verdict": verdict.outcome.value,
        "reason": verdict.reason,
        "weight": verdict.weight,
    }
    accusation = {"flip": verdict.flip and list(verdict.flip), "score": verdict.score}
    return entry | {key: value for key, value in accusation.items() if value is not None}


def line_of(result: RoundResult) -> Line:
    """The defence's part of a line. The writer adds the time, and whoever evaluates adds the scores."""
    line = {
        "round": result.number,
        "seconds": None,
        "accuracy": None,
        "recall": None,
        "coupling": asdict(result.coupling) if result.coupling else None,
        "updates": [update_entry(verdict) for verdict in result.verdicts],
    }
    occasional = {"privacy": result.privacy and asdict(result.privacy), "notices": list(result.notices)}
    return line | {key: value for key, value in occasional.items() if value}


def encoded(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def detection(lines: Iterable[Line], banned: Sequence[str], malicious: Sequence[str]) -> dict[str, Any]:
    """How the defence did, from lines whose updates say whether they were poisoned."""
    judged = [update for line in lines for update in line["updates"] if update["verdict"] != Outcome.REJECTED]
    counts: dict[str, Any] = {}
    for kind, poisoned in (("poisoned", True), ("honest", False)):
        updates = [update for update in judged if update["poisoned"] == poisoned]
        counts[f"{kind}_updates"] = len(updates)
        counts[f"{kind}_dropped"] = sum(Outcome(update["verdict"]).kept_out for update in updates)
        counts[f"{kind}_weight"] = sum(update["weight"] for update in updates)
    counts["malicious_banned"] = len(set(banned) & set(malicious))
    counts["honest_banned"] = len(set(banned) - set(malicious))
    return counts
