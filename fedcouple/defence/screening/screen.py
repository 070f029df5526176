"""Turns scores into verdicts, and remembers who is banned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedcouple.defence.evidence import Evidence
from fedcouple.defence.options import checked
from fedcouple.defence.screening import anomalies
from fedcouple.defence.screening.cases import GUILT_TO_BAN, HINT, Cases, Charge, League
from fedcouple.defence.screening.flips import score_flips
from fedcouple.defence.screening.habits import Habit, Habits
from fedcouple.defence.screening.participation import Participation
from fedcouple.defence.screening.readings import Reading, Readings, flip_hints, flip_readings
from fedcouple.defence.screening.reference import Reference
from fedcouple.defence.screening.traits import Traits, is_plenary, traits_of
from fedcouple.defence.verdicts import Outcome, Verdict, class_name

MIN_REFERENCE = 4  # updates; with fewer, only the norm bound applies
SETTLED_REFERENCE = 16  # with fewer, the round itself helps to calibrate and nobody is banned
# A young model lurches toward each round's few clients, and the next round's all pull it back.
YOUNG_ROUNDS, YOUNG_CAUTION = 6, 1.6

_TIMES = {1: "first time", 2: "second time", 3: "third time"}


class Screen:
    """Judges each update against the federation's own, and each client by what has built up against it."""

    @checked
    def __init__(self, *, cap_participation: bool = True, class_names: Sequence[str] | None = None) -> None:
        self.cap_participation = cap_participation
        self.class_names = class_names
        self.banned: dict[str, str] = {}  # with the reason
        self._reference, self._cases, self._participation = Reference(), Cases(), Participation()
        self._habits = Habits()

    def lift_ban(self, client: str) -> None:
        """Let a client take part again, with a clean record."""
        self.banned.pop(client, None)
        self._cases.close(client)

    def judge(self, number: int, evidence: Evidence) -> tuple[list[Verdict], np.ndarray]:
        """Each update's verdict, and the factor that brings its norm within the bound."""
        clients, earlier = evidence.clients, self._habits.recall(evidence)
        traits = traits_of(evidence, earlier)
        moved = evidence.norms > 0  # an update of zeros harms nothing and calibrates nothing
        settled = len(self._reference) >= SETTLED_REFERENCE
        reference = self._reference if settled else self._reference.joined(clients, traits, moved)

        readings: list[Readings] = [{} for _ in clients]
        leagues: dict[Charge, League] = {}
        if len(reference) >= MIN_REFERENCE:
            readings, leagues = self._read(number, evidence, traits, reference, earlier)
        shrinks = np.ones(len(clients))
        if len(reference):
            limit = anomalies.norm_limit(traits, reference.traits)
            shrinks = limit / np.maximum(evidence.norms, limit)
        fair = self._participation.factors(clients, evidence.population)
        if not self.cap_participation:
            fair[:] = 1

        everyone = evidence.population + len(self.banned)
        verdicts = [
            _bounded(self._weigh(client, found, leagues, settled, everyone), float(shrink), float(factor))
            for client, found, shrink, factor in zip(clients, readings, shrinks, fair, strict=True)
        ]
        trusted = moved & [not verdict.outcome.kept_out for verdict in verdicts]
        self._habits.remember(evidence, earlier, trusted)
        self._reference = self._reference.joined(clients, traits, trusted)
        accomplices = {verdict.client for verdict in verdicts if verdict.flip in leagues}
        self._reference.trim(evidence.population, accomplices | self.banned.keys())
        return verdicts, shrinks

    def _read(
        self, number: int, evidence: Evidence, traits: Traits, reference: Reference, earlier: Habit
    ) -> tuple[list[Readings], dict[Charge, League]]:
        """Score each update on what it hints at, on its open cases and on what leagues are doing."""
        readings: list[Readings] = [{} for _ in evidence.clients]
        for kind, scores in anomalies.score_anomalies(
            traits, reference.traits, plenary=is_plenary(evidence)
        ).items():
            for row in np.flatnonzero((scores > anomalies.ALARM / 2) & (evidence.norms > 0)).tolist():
                readings[row][kind] = Reading(float(scores[row]), anomalies.ALARM)
        rare = self._habits.rare_classes(earlier)
        flips = score_flips(evidence, traits, reference, rare) if evidence.classes else None
        if flips and number <= YOUNG_ROUNDS and not is_plenary(evidence):
            flips = replace(flips, alarm=YOUNG_CAUTION * flips.alarm)
        if flips:
            for row in np.flatnonzero(flips.scores.max(axis=1) >= HINT * flips.alarm).tolist():
                readings[row].update(flip_hints(evidence, flips, row))
        for client, found in zip(evidence.clients, readings, strict=True):
            for charge, reading in found.items():
                self._cases.note(client, charge, reading.level, reading.direction, number)
        leagues = self._cases.leagues(number, evidence.population, self.banned)
        if flips:
            for row, client in enumerate(evidence.clients):
                followed = leagues | self._cases.of(client)
                pairs = [pair for pair in followed if isinstance(pair, tuple) and pair not in readings[row]]
                readings[row].update(flip_readings(evidence, flips, row, pairs))
        return readings, leagues

    def _weigh(
        self, client: str, readings: Readings, leagues: dict[Charge, League], settled: bool, everyone: int
    ) -> Verdict:
        if client in self.banned:
            return Verdict(client, Outcome.BANNED, self.banned[client], weight=0)
        readings = dict.fromkeys(self._cases.of(client), Reading()) | readings
        if not readings:
            return Verdict(client)
        cases = {charge: self._cases.open(client, charge) for charge in readings}
        proven = []
        for charge, reading in readings.items():
            league = leagues.get(charge)
            # Below the alarm, only the league makes a score count, and only for updates like its own.
            stray = league and reading.level < 1 and not league.resembles(client, reading.direction)
            if cases[charge].add(0.0 if stray else reading.level, league):
                proven.append(charge)
        self._cases.tidy(client)
        if not proven:
            doubts = [
                f"{self._describe(charge, reading)}, but may be teaching what the model has wrong"
                for charge, reading in readings.items()
                if reading.doubtful and reading.score >= reading.alarm
            ]
            return Verdict(client, reason=doubts[0] if doubts else "")

        # A flip disturbs an update in other ways too, and is the more telling charge.
        charge = max(
            proven, key=lambda c: (isinstance(c, tuple) and readings[c].level >= 1, readings[c].level)
        )
        strikes, outcome = cases[charge].strikes, Outcome.DROPPED
        reason = f"{self._describe(charge, readings[charge])}, {_TIMES.get(strikes, f'{strikes} times')}"
        if settled and cases[charge].guilt >= GUILT_TO_BAN:
            if 2 * leagues.get(charge, League()).members >= everyone:
                reason += "; half of all clients do the same, so the data may have changed: no ban"
            else:
                outcome, self.banned[client] = Outcome.BANNED, reason
        flip = charge if isinstance(charge, tuple) else None
        return Verdict(client, outcome, reason, weight=0, flip=flip, score=readings[charge].score)

    def _describe(self, charge: Charge, reading: Reading) -> str:
        if isinstance(charge, str):
            return f"{anomalies.DESCRIPTIONS[charge]}, {reading.score:.1f} σ"
        source, target = (class_name(index, self.class_names) for index in charge)
        return f"pulls {source} toward {target}, {reading.score:.1f} σ"

    def state(self) -> dict[str, Any]:
        return {
            "banned": list(self.banned.items()),
            "reference": self._reference.state(),
            "cases": self._cases.state(),
            "participation": self._participation.state(),
            "habits": self._habits.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.banned = dict(state["banned"])
        self._reference.restore(state["reference"])
        self._cases.restore(state["cases"])
        self._participation.restore(state["participation"])
        self._habits.restore(state["habits"])


def _bounded(verdict: Verdict, shrink: float, fair: float) -> Verdict:
    if verdict.outcome.kept_out or min(shrink, fair) >= 1:
        return verdict
    reasons = [verdict.reason] if verdict.reason else []
    if shrink < 1:
        reasons.append(f"its norm is {1 / shrink:.1f} times the bound")
    if fair < 1:
        reasons.append(f"takes part {1 / fair:.1f} times as often as its share")
    return Verdict(verdict.client, Outcome.DOWN_WEIGHTED, "; ".join(reasons), factor=fair)
