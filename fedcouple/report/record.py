"""One run as the report sees it: its lines, its audit, and what the attack cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedcouple.defence.verdicts import Outcome, class_name
from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.lines import detection

MAX_CLASSES_SHOWN, MAX_VICTIMS_SHOWN, MAX_METRICS_SHOWN = 64, 3, 8
TRAINED = 0.9  # of the run's best accuracy: below it, a low score says that the model is young


@dataclass(frozen=True)
class Cost:
    """A score at the end, and what it can fairly be compared with."""

    label: str
    last: float
    before: float | None = None  # the last score before the attack
    lowest: float | None = None  # since the attack began, if that is below both of the above
    others: float | None = None  # the other classes' mean recall at the end


@dataclass
class Response:
    """What the run's own strategy did with some updates."""

    sent: int = 0
    kept_out: int = 0
    banned: int | None = None  # the round of the first ban
    last_let_in: int | None = None  # a round

    def add(self, number: int, outcome: Outcome) -> None:
        self.sent += 1
        self.kept_out += outcome.kept_out
        if outcome is Outcome.BANNED:
            self.banned = self.banned or number
        if not outcome.kept_out:
            self.last_let_in = number


def last_known(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known[-1]) if len(known) else None


class Record:
    def __init__(self, folder: RunFolder, title: str) -> None:
        self.folder, self.title = folder, title
        self.audit = audit(folder)
        self.lines = [line for line in folder.rounds() if line["round"] <= self.audit.rounds]
        self.summary, self.truth = folder.summary(), folder.about.get("truth")
        self.numbers = np.array([line["round"] for line in self.lines], int)
        self.accuracy = self.series("accuracy")
        names = dict.fromkeys(name for line in self.lines for name in line.get("metrics", ()))
        self.metrics = {name: self.series("metrics", name) for name in list(names)[:MAX_METRICS_SHOWN]}
        recalls = [line.get("recall") or [] for line in self.lines]
        self.recall = np.full((len(recalls), max(map(len, recalls), default=0)), np.nan)
        for row, values in zip(self.recall, recalls, strict=True):
            row[: len(values)] = np.array(values, float)
        # To each named client from the round in which it began, to all of those, and to every other update.
        self.responses = {client: Response() for client in self.under_attack}
        self.to_named, self.to_others = Response(), Response()
        self._count_responses()

    def series(self, *keys: str) -> np.ndarray:
        """A value of each line, by its nested keys. NaN where it is missing."""
        values: list[Any] = list(self.lines)
        for key in keys:
            values = [value.get(key) if value else None for value in values]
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

    @cached_property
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

    def recall_of(self, name: str) -> np.ndarray:
        """By the class's name, since another run may number it differently or lack it."""
        names = [self.name_of(c) for c in range(self.recall.shape[1])]
        return self.recall[:, names.index(name)] if name in names else np.full(len(self.lines), np.nan)

    def _before_attack(self, values: np.ndarray) -> float | None:
        return last_known(values[self.numbers < (self.onset or 0)])

    @property
    def trained_before_attack(self) -> bool:
        scores = self.metrics.get("r2", self.accuracy)
        if np.isnan(scores).all():
            scores = np.ma.masked_invalid(self.recall).mean(axis=1).filled(np.nan)
        before = self._before_attack(scores)
        return before is not None and before >= TRAINED * np.nanmax(scores)

    def _cost(self, label: str, values: np.ndarray, others: float | None = None) -> Cost | None:
        since = values[self.numbers >= (self.onset or 0)]
        if (last := last_known(since)) is None:
            return None
        before, lowest = self._before_attack(values), float(np.nanmin(since))
        # A young model's scores are low anyway, so only a lasting fall from them is a cost.
        if before is None or not (self.trained_before_attack or last < before):
            return Cost(label, last, others=others)
        return Cost(label, last, before, lowest if lowest < min(before, last) else None)

    @property
    def costs(self) -> list[Cost]:
        spared = [last_known(scores) for c, scores in enumerate(self.recall.T) if c not in self.victims]
        known = [score for score in spared if score is not None]
        others = float(np.mean(known)) if known else None
        victims = self.victims[:MAX_VICTIMS_SHOWN]
        costs = [self._cost(f"Recall of {self.name_of(c)}", self.recall[:, c], others) for c in victims]
        costs.append(self._cost("Accuracy", self.accuracy))
        # Whether more of these is better is not known, so they have no "lowest".
        for label, values in {"Backdoor success rate": self.series("attack_success"), **self.metrics}.items():
            if (last := last_known(values)) is not None:
                costs.append(
                    Cost(label, last, self._before_attack(values) if self.trained_before_attack else None)
                )
        return [cost for cost in costs if cost]

    @cached_property
    def under_attack(self) -> dict[str, int]:
        """Each client that the audit names, with the round from which."""
        culprits = [culprit for attack in self.audit.attacks for culprit in attack.culprits]
        return {c.client: c.since for c in sorted(culprits, key=lambda culprit: -culprit.since)}

    def is_named(self, client: str, number: int) -> bool:
        return number >= self.under_attack.get(client, number + 1)

    def _count_responses(self) -> None:
        for line in self.lines:
            for update in line["updates"]:
                client, number, outcome = update["client"], line["round"], Outcome(update["verdict"])
                if self.is_named(client, number):
                    self.responses[client].add(number, outcome)
                    self.to_named.add(number, outcome)
                elif outcome is not Outcome.REJECTED:
                    self.to_others.add(number, outcome)

    @cached_property
    def banned(self) -> list[str]:
        bans = [u["client"] for line in self.lines for u in line["updates"] if u["verdict"] == Outcome.BANNED]
        return list(self.summary.get("banned", dict.fromkeys(bans)))

    @property
    def privacy(self) -> dict[str, Any] | None:
        return self.lines[-1].get("privacy") if self.lines else None

    @cached_property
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


def compared_scores(records: Sequence[Record]) -> dict[str, list[np.ndarray]]:
    """Each run's recall of the classes that any of them saw flipped, and its accuracy, by label."""
    victims = list(dict.fromkeys(record.name_of(c) for record in records for c in record.victims))
    scores = {
        f"Recall of {name}": [record.recall_of(name) for record in records]
        for name in victims[:MAX_VICTIMS_SHOWN]
    }
    scores["Accuracy"] = [record.accuracy for record in records]
    for name in dict.fromkeys(name for record in records for name in record.metrics):
        scores[name] = [record.series("metrics", name) for record in records]
    return {label: series for label, series in scores.items() if not np.isnan(np.concatenate(series)).all()}
