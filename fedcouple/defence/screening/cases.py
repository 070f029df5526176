"""The running evidence against each client, and against groups of clients that move alike.

Evidence is in nats, as the logarithm of a likelihood ratio.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcouple.defence.screening.calibration import surprise
from fedcouple.defence.screening.signals.scores import Hypothesis, Scores

ALLOWANCE = 2.0  # the surprise that an update may show without adding to a case
FADING = 0.5  # so that a lasting difference counts at most twice, however long it lasts
ENTRY = 3.0  # the least that a client pays to join a group: honest ones also react to the model together
OPENING = 2.0  # the score that opens a case
LEADS, CASES_PER_CLIENT, FOLLOWED = 3, 5, 4
EXPIRY = 15  # rounds
RAISED = 8.0  # the evidence of a group from which its hypothesis is tried on everyone
PROOF_WHILE_EXCLUDED = 2.5  # times the proof when the client was last in the model

_Found = dict[Hypothesis, dict[str, tuple[float, float]]]  # each client's suspicion and proof


def _added(evidence: float, score: float) -> float:
    return max(FADING * evidence + surprise(score) - ALLOWANCE, 0)


@dataclass
class Case:
    """One client and one hypothesis."""

    since: int
    latest: int = 0
    score: float = 0.0  # of the latest update
    evidence: float = 0.0
    proof: float = 0.0
    holds: int = 0  # updates that were kept out or on probation
    firm: bool = False  # its updates are kept out for as long as the evidence lasts
    diffuse: bool = False  # the change that it began with was all over
    direction: np.ndarray | None = None  # of the change at the first hold
    evidence_inside: float = 0.0  # when the client was last in the model
    proof_inside: float = 0.0

    def add(self, number: int, score: float, proof: float, *, presence: float) -> None:
        """`presence` is the client's part in the model, from 0 to 1.

        The model drifts from the data of a client that is kept out, so only that part of a rise counts.
        """
        self.latest, self.score = number, score
        evidence, self.proof = _added(self.evidence, score), _added(self.proof, proof)
        if presence < 1:
            ceiling = self.evidence_inside + presence * (evidence - self.evidence_inside)
            self.evidence = min(evidence, max(ceiling, self.evidence_inside, self.evidence))
            self.proof = min(self.proof, PROOF_WHILE_EXCLUDED * self.proof_inside)
        else:
            self.evidence = self.evidence_inside = evidence
            self.proof_inside = self.proof


def joint(strengths: Iterable[float], population: int) -> float:
    """The evidence that some clients act together. Each pays for having been picked among so many."""
    best = total = 0.0
    for rank, strength in enumerate(sorted(strengths, reverse=True), start=1):
        # Half as much again as chance alone asks, or a slight misfit of the tail would add up over thousands.
        total += strength - max(1.5 * (math.log(max(population - rank, 1) / rank) - 1), ENTRY)
        best = max(best, total)
    return best


class Cases:
    def __init__(self) -> None:
        self._cases: dict[str, dict[Hypothesis, Case]] = {}
        self.excluded: dict[str, float] = {}  # the clients whose latest update lost weight, with its factor
        self.groups: dict[Hypothesis, dict[str, Case]] = {}

    def of(self, client: str) -> dict[Hypothesis, Case]:
        return self._cases.get(client, {})

    def add(
        self,
        number: int,
        judged: dict[int, str],
        stale: np.ndarray,
        signals: Iterable[Scores],
        population: int,
    ) -> None:
        """Count a round. `judged` maps rows to clients, and `stale` marks those without a usable past."""
        for scores in signals:
            found = self._leads(judged, scores)
            # What a group shows is looked for in everyone, however faint beside their other scores.
            for hypothesis in self._raised(found, population):
                for row, client in judged.items():
                    if (column := scores.column(row, hypothesis)) is not None:
                        score, proof = scores.suspicion[row, column], scores.proof[row, column]
                        if stale[row]:
                            score = max(score, scores.likeness[row, column] - 1)
                        found[hypothesis][client] = score, proof
            for hypothesis, clients in found.items():
                for client, (score, proof) in clients.items():
                    case = self._cases.setdefault(client, {}).setdefault(hypothesis, Case(number))
                    case.add(number, float(score), float(proof), presence=self.excluded.get(client, 1))
        self._prune(number)
        self._regroup()

    def _leads(self, judged: dict[int, str], scores: Scores) -> _Found:
        """Each update's scores on its strongest hypotheses, and on its sender's open cases."""
        suspicion = scores.suspicion
        found: _Found = defaultdict(dict)
        ranked = np.argpartition(-suspicion, min(LEADS, suspicion.shape[1] - 1), axis=1)
        strongest = ranked[:, :LEADS].tolist()
        for row, client in judged.items():
            fresh = [scores.hypothesis(row, c) for c in strongest[row] if suspicion[row, c] > OPENING]
            for hypothesis in [*self.of(client), *fresh]:
                if (column := scores.column(row, hypothesis)) is not None:
                    found[hypothesis][client] = suspicion[row, column], scores.proof[row, column]
        return found

    def _raised(self, found: _Found, population: int) -> list[Hypothesis]:
        """The hypotheses with the strongest groups, this round's scores included."""
        strengths = {}
        for hypothesis in {**self.groups, **found}:
            members = {client: case.evidence for client, case in self.groups.get(hypothesis, {}).items()}
            for client, (score, _) in found.get(hypothesis, {}).items():
                members[client] = _added(members.get(client, 0), score)
            if (strength := joint(members.values(), population)) > RAISED:
                strengths[hypothesis] = strength
        return sorted(strengths, key=lambda hypothesis: -strengths[hypothesis])[:FOLLOWED]

    def _prune(self, number: int) -> None:
        for client, cases in list(self._cases.items()):
            live = [(h, c) for h, c in cases.items() if c.evidence and (c.firm or number - c.latest < EXPIRY)]
            live.sort(key=lambda entry: (not entry[1].firm, -entry[1].evidence))
            self._cases[client] = dict(live[:CASES_PER_CLIENT])
            if not live:
                del self._cases[client]

    def _regroup(self) -> None:
        self.groups = {}
        for client, cases in self._cases.items():
            for hypothesis, case in cases.items():
                self.groups.setdefault(hypothesis, {})[client] = case

    def note_exclusions(self, clients: Sequence[str], factors: np.ndarray, below: float) -> None:
        for client, factor in zip(clients, factors.tolist(), strict=True):
            self.excluded.pop(client, None)
            if factor < below:
                self.excluded[client] = factor

    def forget(self, client: str) -> None:
        self._cases.pop(client, None)
        self.excluded.pop(client, None)
        for group in self.groups.values():
            group.pop(client, None)

    def state(self) -> dict[str, Any]:
        cases = [
            [client, h, dict(vars(case))] for client in self._cases for h, case in self.of(client).items()
        ]
        return {"cases": cases, "excluded": list(self.excluded.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._cases, self.excluded = {}, dict(state["excluded"])
        for client, hypothesis, case in state["cases"]:
            key = hypothesis if isinstance(hypothesis, str) else (hypothesis[0], hypothesis[1])
            self._cases.setdefault(client, {})[key] = Case(**case)
        self._regroup()
