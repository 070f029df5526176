"""One run as the report sees it: its lines, its audit, and what the attack cost."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedcouple.defence.verdicts import Outcome, class_name
from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.lines import detection

MAX_CLASSES_SHOWN = 64


@dataclass(frozen=True)
class Cost:
    """A score before the first attack, at its worst since, and at the end."""

    label: str
    before: float | None
    lowest: float
    last: float


class Record:
    def __init__(self, folder: RunFolder, title: str) -> None:
        self.folder, self.title = folder, title
        self.audit = audit(folder)
        self.lines = [line for line in folder.rounds() if line["round"] <= self.audit.rounds]
        self.summary, self.truth = folder.summary(), folder.about.get("truth")
        self.numbers = np.array([line["round"] for line in self.lines], int)
        self.accuracy = self.series("accuracy")
        recalls = [line.get("recall") or [] for line in self.lines]
        self.recall = np.full((len(recalls), max(map(len, recalls), default=0)), np.nan)
        for row, values in zip(self.recall, recalls, strict=True):
            row[: len(values)] = np.array(values, float)

    def series(self, *keys: str) -> np.ndarray:
        """A value of each line, by its nested keys. NaN where it is missing."""
        values: list[Any] = list(self.lines)
        for key in keys:
            values = [value and value.get(key) for value in values]
        return np.array(values, float)

    def name_of(self, index: int) -> str:
        return class_name(index, self.audit.classes)

    @property
    def facts(self) -> list[str]:
        settings = self.folder.settings()
        # An import path is named without its folder, which is the owner's business.
        names = [Path(settings[part]["name"]).name for part in ("data", "strategy") if part in settings]
        clients = len({update["client"] for line in self.lines for update in line["updates"]})
        return [*names, f"{clients:,} clients seen", f"{self.audit.rounds:,} rounds"]

    @cached_property
    def flips(self) -> list[tuple[int, int]]:
        """Those found, and then a simulation's true ones."""
        found = [attack.flip for attack in self.audit.attacks if attack.flip]
        true = self.truth["flips"] if self.truth and self.truth["malicious"] else []
        return list(dict.fromkeys([*found, *((source, target) for source, target in true)]))

    @property
    def victims(self) -> list[int]:
        """The flipped classes whose recall is known."""
        sources = dict.fromkeys(source for source, _ in self.flips)
        return [c for c in sources if c < self.recall.shape[1] and not np.isnan(self.recall[:, c]).all()]

    @property
    def onset(self) -> int | None:
        return self.audit.attacks[0].since if self.audit.attacks else None

    def classes_shown(self, classes: int) -> list[int]:
        """All classes, or where they are too many, those in a flip and those with the lowest recall."""
        scored = self.recall[~np.isnan(self.recall).all(axis=1)]
        weakest = np.argsort(scored[-1], kind="stable").tolist() if len(scored) else []
        ranked = dict.fromkeys([*(c for flip in self.flips for c in flip), *weakest, *range(classes)])
        return sorted([c for c in ranked if c < classes][:MAX_CLASSES_SHOWN])

    @property
    def costs(self) -> list[Cost]:
        scores = {f"Recall of {self.name_of(c)}": self.recall[:, c] for c in self.victims[:3]}
        scores |= {"Accuracy": self.accuracy, "Backdoor success rate": self.series("attack_success")}
        costs, onset = [], self.onset or 0
        for label, values in scores.items():
            known = ~np.isnan(values)
            before, since = values[known & (self.numbers < onset)], values[known & (self.numbers >= onset)]
            if len(since):
                costs.append(Cost(label, before[-1] if len(before) else None, since.min(), since[-1]))
        return costs

    @cached_property
    def under_attack(self) -> dict[str, int]:
        """Each client that the audit names, with the round from which."""
        culprits = [culprit for attack in self.audit.attacks for culprit in attack.culprits]
        return {c.client: c.since for c in sorted(culprits, key=lambda culprit: -culprit.since)}

    def is_named(self, client: str, number: int) -> bool:
        return number >= self.under_attack.get(client, number + 1)

    @cached_property
    def responses(self) -> dict[str, dict[str, Any]]:
        """What the run's own strategy did about each named client, from the round in which it began."""
        responses: dict[str, dict[str, Any]] = {
            client: {"sent": 0, "kept_out": 0, "banned": None} for client in self.under_attack
        }
        for line in self.lines:
            for update in line["updates"]:
                if self.is_named(update["client"], line["round"]):
                    response, outcome = responses[update["client"]], Outcome(update["verdict"])
                    response["sent"] += 1
                    response["kept_out"] += outcome.kept_out
                    if outcome is Outcome.BANNED:
                        response["banned"] = response["banned"] or line["round"]
        return responses

    @cached_property
    def banned(self) -> list[str]:
        bans = [u["client"] for line in self.lines for u in line["updates"] if u["verdict"] == Outcome.BANNED]
        return list(self.summary.get("banned", dict.fromkeys(bans)))

    @property
    def privacy(self) -> dict[str, Any] | None:
        return self.lines[-1].get("privacy") if self.lines else None

    @property
    def detection(self) -> list[tuple[str, int, int, int]]:
        """Where the truth is known: what was decided, and its true, false and missed accusations."""
        if not self.truth:
            return []
        labelled = [line for line in self.lines if all("poisoned" in update for update in line["updates"])]
        counts = detection(labelled, self.banned, self.truth["malicious"])
        guilty = {u["client"] for line in labelled for u in line["updates"] if u["poisoned"]}
        caught = counts["poisoned_dropped"]
        rows = [
            (
                "Updates kept out by the run",
                caught,
                counts["honest_dropped"],
                counts["poisoned_updates"] - caught,
            )
        ]
        for label, clients in (
            ("banned by the run", self.banned),
            ("named by the audit", self.audit.clients),
        ):
            accused = set(clients)
            rows.append(
                (f"Clients {label}", len(accused & guilty), len(accused - guilty), len(guilty - accused))
            )
        return rows
