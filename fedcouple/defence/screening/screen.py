"""Turns scores into verdicts, and remembers who is banned."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcouple.defence.evidence import SKETCH_WIDTH, Evidence
from fedcouple.defence.options import checked
from fedcouple.defence.screening import anomalies
from fedcouple.defence.screening.cases import Case, Cases, Charge
from fedcouple.defence.screening.flips import FlipScores, score_flips
from fedcouple.defence.screening.participation import Participation
from fedcouple.defence.screening.reference import Reference
from fedcouple.defence.screening.traits import Traits, traits_of
from fedcouple.defence.verdicts import Outcome, Verdict, class_name

MIN_REFERENCE = 4  # updates; with fewer, nothing is judged
SETTLED_REFERENCE = 24  # with fewer, the round itself helps to calibrate and nobody is banned
ACCOMPLICES = 2  # clients that must raise the alarm for one flip before weaker pulls count
SUSPICION_DRAIN, SUSPICION_TO_DROP, MAX_SUSPICION = 1.5, 1.2, 6.0  # in σ
GUILT_DRAIN, LONE_GUILT_DRAIN, MAX_GUILT_STEP, GUILT_TO_BAN = 0.8, 1.5, 1.0, 2.0  # in alarm levels

_TIMES = {1: "first time", 2: "second time", 3: "third time"}


@dataclass(frozen=True)
class _Reading:
    """One update's score on one charge."""

    score: float
    alarm: float
    doubtful: bool = False


class Screen:
    """Judges each update against the federation's own, and each client by what has built up against it."""

    @checked
    def __init__(self, *, cap_participation: bool = True, class_names: Sequence[str] | None = None) -> None:
        self.cap_participation = cap_participation
        self.class_names = class_names
        self.banned: dict[str, str] = {}  # with the reason
        self._reference, self._cases, self._participation = Reference(), Cases(), Participation()
        self._sketches: dict[str, np.ndarray] = {}  # each client's last trusted one

    def lift_ban(self, client: str) -> None:
        """Let a client take part again, with a clean record."""
        self.banned.pop(client, None)
        self._cases.close(client)

    def judge(self, number: int, evidence: Evidence) -> tuple[list[Verdict], np.ndarray]:
        """Each update's verdict, and the factor that brings its norm within the bound."""
        clients, nothing = evidence.clients, np.zeros(SKETCH_WIDTH, np.float32)
        traits = traits_of(evidence, np.stack([self._sketches.get(client, nothing) for client in clients]))
        moved = evidence.norms > 0  # an update of zeros harms nothing and calibrates nothing
        settled = len(self._reference) >= SETTLED_REFERENCE
        reference = self._reference if settled else self._reference.joined(clients, traits, moved)

        readings: list[dict[Charge, _Reading]] = [{} for _ in clients]
        if len(reference) >= MIN_REFERENCE:
            readings = self._read(number, evidence, traits, reference)
        shrinks = np.ones(len(clients))
        if len(reference):
            limit = anomalies.norm_limit(traits, reference.traits)
            shrinks = limit / np.maximum(evidence.norms, limit)
        fair = self._participation.factors(clients, evidence.population)
        accused = self._cases.accused(number)

        verdicts = []
        for row, client in enumerate(clients):
            verdict = self._weigh(client, readings[row], accused, settled, evidence.population)
            if not verdict.outcome.kept_out:
                verdict = _bounded(
                    verdict, float(shrinks[row]), float(fair[row]) if self.cap_participation else 1
                )
            verdicts.append(verdict)

        trusted = moved & [not verdict.outcome.kept_out for verdict in verdicts]
        self._sketches.update((clients[row], evidence.sketch[row].copy()) for row in np.flatnonzero(trusted))
        self._reference = self._reference.joined(clients, traits, trusted)
        in_league = {
            v.client for v in verdicts if v.outcome.kept_out and accused[v.flip or ""] >= ACCOMPLICES
        }
        self._reference.trim(evidence.population, in_league | self.banned.keys())
        return verdicts, shrinks

    def _read(
        self, number: int, evidence: Evidence, traits: Traits, reference: Reference
    ) -> list[dict[Charge, _Reading]]:
        """Score each update on the charges that it raises, that are open against it or that others face."""
        readings: list[dict[Charge, _Reading]] = [{} for _ in evidence.clients]
        for kind, scores in anomalies.score_anomalies(traits, reference.traits).items():
            for row in np.flatnonzero((scores > anomalies.ALARM / 2) & (evidence.norms > 0)):
                readings[row][kind] = _Reading(float(scores[row]), anomalies.ALARM)
        flips = score_flips(evidence, traits, reference) if evidence.classes else None
        if flips:
            for row, pair in enumerate(flips.scores.argmax(axis=1)):
                if flips.scores[row, pair] >= flips.alarm:
                    readings[row].update(_flip_reading(flips, row, int(pair)))
        for client, found in zip(evidence.clients, readings, strict=True):
            for charge, reading in found.items():
                if reading.score >= reading.alarm and not reading.doubtful:
                    self._cases.open(client, charge).last_alarm = number
        if flips:
            shared = {charge for charge, count in self._cases.accused(number).items() if count >= ACCOMPLICES}
            for row, client in enumerate(evidence.clients):
                for flip in sorted(c for c in shared | self._cases.of(client).keys() if isinstance(c, tuple)):
                    for pair in np.flatnonzero(
                        (flips.sources[row] == flip[0]) & (flips.targets[row] == flip[1])
                    ):
                        readings[row].update(_flip_reading(flips, row, int(pair)))
        return readings

    def _weigh(
        self,
        client: str,
        readings: dict[Charge, _Reading],
        accused: Counter[Charge],
        settled: bool,
        population: int,
    ) -> Verdict:
        if client in self.banned:
            return Verdict(client, Outcome.BANNED, self.banned[client], weight=0)
        unseen = _Reading(score=0.0, alarm=1.0)
        readings = dict.fromkeys(self._cases.of(client), unseen) | readings
        proven: list[tuple[Charge, _Reading, Case]] = []
        doubt = ""
        for charge, reading in readings.items():
            if reading.doubtful:
                if reading.score >= reading.alarm:
                    doubt = f"{self._describe(charge, reading)}, but may be teaching what the model has wrong"
                reading = unseen
            case = self._cases.open(client, charge)
            if _accumulate(case, charge, reading, accused[charge] >= ACCOMPLICES):
                proven.append((charge, reading, case))
        self._cases.tidy(client)
        if not proven:
            return Verdict(client, reason=doubt)

        # A flip disturbs an update in other ways too, and is the more telling charge.
        charge, reading, case = max(
            proven,
            key=lambda p: (isinstance(p[0], tuple) and p[1].score >= p[1].alarm, p[1].score / p[1].alarm),
        )
        reason = f"{self._describe(charge, reading)}, {_TIMES.get(case.strikes, f'{case.strikes} times')}"
        outcome = Outcome.DROPPED
        if settled and case.guilt >= GUILT_TO_BAN:
            if 2 * accused[charge] >= population + len(self.banned):
                reason += "; half of all clients do the same, so the data may have changed: no ban"
            else:
                outcome, self.banned[client] = Outcome.BANNED, reason
        flip = charge if isinstance(charge, tuple) else None
        return Verdict(client, outcome, reason, weight=0, flip=flip, score=reading.score)

    def _describe(self, charge: Charge, reading: _Reading) -> str:
        if isinstance(charge, str):
            return f"{anomalies.DESCRIPTIONS[charge]}, {reading.score:.1f} σ"
        source, target = (class_name(index, self.class_names) for index in charge)
        return f"pulls {source} toward {target}, {reading.score:.1f} σ"

    def state(self) -> dict[str, Any]:
        return {
            "banned": dict(self.banned),
            "reference": self._reference.state(),
            "cases": self._cases.state(),
            "participation": self._participation.state(),
            "sketched": list(self._sketches),
            "sketches": np.array(list(self._sketches.values()), np.float32),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.banned = dict(state["banned"])
        self._reference.restore(state["reference"])
        self._cases.restore(state["cases"])
        self._participation.restore(state["participation"])
        self._sketches = dict(zip(state["sketched"], state["sketches"], strict=True))


def _flip_reading(flips: FlipScores, row: int, pair: int) -> dict[Charge, _Reading]:
    flip = (int(flips.sources[row, pair]), int(flips.targets[row, pair]))
    return {flip: _Reading(float(flips.scores[row, pair]), flips.alarm, bool(flips.doubtful[row, pair]))}


def _accumulate(case: Case, charge: Charge, reading: _Reading, in_league: bool) -> bool:
    """Add a reading to its case. True if the update should be dropped."""
    level = reading.score / reading.alarm
    drain = GUILT_DRAIN if in_league else LONE_GUILT_DRAIN
    # An honest round forgives only a little, or attacking now and then would cost nothing.
    case.guilt = max(0.0, case.guilt + min(max(level - drain, -0.2), MAX_GUILT_STEP))
    case.suspicion = min(max(0.0, case.suspicion + reading.score - SUSPICION_DRAIN), MAX_SUSPICION)
    suspected = isinstance(charge, tuple) and in_league and case.suspicion >= SUSPICION_TO_DROP
    drop = level >= 1 or (suspected and reading.score > 0)
    case.strikes += drop
    return drop


def _bounded(verdict: Verdict, shrink: float, fair: float) -> Verdict:
    reasons = [verdict.reason] if verdict.reason else []
    if shrink < 1:
        reasons.append(f"its norm is {1 / shrink:.1f} times the bound")
    if fair < 1:
        reasons.append(f"takes part {1 / fair:.1f} times as often as its share")
    outcome = Outcome.DOWN_WEIGHTED if min(shrink, fair) < 1 else Outcome.ACCEPTED
    return Verdict(verdict.client, outcome, "; ".join(reasons), weight=fair)
