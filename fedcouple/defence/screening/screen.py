"""The detector: evidence → signals → calibration → running evidence → policy → verdicts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcouple.defence.evidence import Evidence
from fedcouple.defence.options import Fraction, checked
from fedcouple.defence.screening import norms
from fedcouple.defence.screening.calibration import Calibration
from fedcouple.defence.screening.cases import Cases
from fedcouple.defence.screening.participation import LONE_LEVEL, Participation
from fedcouple.defence.screening.policy import Policy, Ruling
from fedcouple.defence.screening.reasons import Deed, deed_of, reason_of
from fedcouple.defence.screening.residuals import Background
from fedcouple.defence.screening.signals import score_all
from fedcouple.defence.screening.signals.coupling import COUPLING, LayerScores
from fedcouple.defence.screening.signals.scores import Scores, signal_of
from fedcouple.defence.screening.validation import Candidate, Losses, Validation
from fedcouple.defence.verdicts import Outcome, Verdict, factors_of

FALSE_ALARM_RATE = 0.003
# The factor below which the model drifts from a client's data, and the same where others hold like data.
EXCLUDED, EXCLUDED_AMONG_ALIKE = 0.65, 0.25
NEWCOMER = 0.5


@dataclass(frozen=True)
class Judgement:
    """One round. Lists and arrays have an entry for each update."""

    verdicts: list[Verdict]
    shrinks: np.ndarray  # the factors that bring the norms within the bound
    notices: list[str]
    findings: dict[str, tuple[Ruling, Deed]]  # by client, for those in doubt
    signals: dict[str, Scores]


class Screen:
    """Judges each update against its sender's past and its peers. `CouplingFilter` describes the options."""

    @checked
    def __init__(
        self,
        *,
        validate: Losses | None = None,
        trusted_clients: Sequence[str | int] | set[str | int] = (),
        bans: bool = True,
        watch_only: bool = False,
        false_alarm_rate: Fraction = FALSE_ALARM_RATE,
        cap_participation: bool = True,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self.validate, self.trusted = validate, {str(client) for client in trusted_clients}
        self.watch_only, self.class_names = watch_only, class_names
        self._bans, self._rate, self._caps = bans and not watch_only, false_alarm_rate, cap_participation
        self.banned: dict[str, str] = {}  # with the reason
        self.reset()

    def reset(self) -> None:
        """Forget all but the bans."""
        self._calibration, self._background, self._cases = Calibration(), Background(), Cases()
        self._shape: list[int] = []
        self._policy = Policy(self._cases, self._rate, bans=self._bans)
        self._participation, self._validation = Participation(), Validation()

    @property
    def calibrated(self) -> bool:
        return self._calibration.ready

    def lift_ban(self, client: str) -> None:
        """Let a client take part again, with a clean record."""
        self.banned.pop(client, None)
        for part in (self._cases, self._policy, self._validation):
            part.forget(client)

    def judge(
        self,
        number: int,
        evidence: Evidence,
        weights: np.ndarray | None = None,
        candidate: Candidate | None = None,
    ) -> Judgement:
        """`weights` are the bounded numbers of examples. `candidate` makes a model from coefficients."""
        # Evidence on a model with other layers or classes cannot be compared.
        if any(before != now for before, now in zip(self._shape, evidence.shape, strict=False)):
            self.reset()
        self._shape = max(self._shape, evidence.shape, key=len)
        clients, calibration = evidence.clients, self._calibration
        weights = np.ones(len(clients)) if weights is None else weights
        moved = evidence.norms > 0  # an update of zeros harms nothing and calibrates nothing
        trusted = np.array([client in self.trusted for client in clients])
        judged = {r: c for r, c in enumerate(clients) if moved[r] and not trusted[r] and c not in self.banned}

        calibration.begin(number, evidence)
        enrolled = evidence.population + len(self.banned)
        self._policy.begin(number, clients, enrolled, calibration.alike)
        residuals = self._background.measure(number, evidence) if evidence.layers else None
        signals = score_all(evidence, calibration, residuals)
        self._cases.add(number, judged, calibration.stale, signals.values(), self._policy.population)
        self._policy.survey(signals)
        verdicts, findings, renewed = [self._unjudged(client) for client in clients], {}, moved.copy()
        for row, client in judged.items():
            if ruling := self._policy.rule(client, row, signals):
                group = [*self._cases.groups[ruling.hypothesis].values()]
                scores = signals[signal_of(ruling.hypothesis)]
                deed = deed_of(ruling, group, scores, evidence, row, classifier=bool(self.class_names))
                findings[client], renewed[row] = (ruling, deed), ruling.renews
                verdicts[row] = self._verdict(client, ruling, deed)
            elif self.banned and calibration.ready and not calibration.known[row]:
                verdicts[row] = verdicts[row].weighed(NEWCOMER, "is new, and could be a banned client")

        bounds = np.where(trusted, 1, norms.shrinks(evidence.norms, weights, calibration))
        # Once an attack is proven, a client that comes unusually often is likelier to be part of it.
        level = self._rate if self.banned else LONE_LEVEL
        fair = self._participation.factors(clients, evidence.population, level)
        fair = np.where(trusted | (not self._caps), 1, fair)

        def shrinks_for(verdicts: list[Verdict]) -> np.ndarray:
            damping = norms.damping(evidence.sketch, weights, fair * factors_of(verdicts))
            return np.where(trusted, 1, bounds * damping)

        if candidate and (validate := self.validate):
            shrinks = shrinks_for(verdicts)
            verdicts = self._validation.review(
                verdicts, trusted, weights * fair, lambda shares: validate(candidate(shares * shrinks))
            )
        factors, shrinks = factors_of(verdicts), shrinks_for(verdicts)
        calibration.learn(moved & [client not in findings for client in clients], renewed)
        if evidence.layers:
            coupling = signals.get(COUPLING)
            self._background.learn(renewed, coupling.by_layer if isinstance(coupling, LayerScores) else None)
        self._cases.note_exclusions(clients, factors, EXCLUDED_AMONG_ALIKE if calibration.alike else EXCLUDED)
        self.banned |= {v.client: v.reason for v in verdicts if v.outcome is Outcome.BANNED}

        for row in np.flatnonzero(fair < 1).tolist():
            reason = f"takes part {1 / fair[row]:.1f} times as often as its share"
            verdicts[row] = verdicts[row].weighed(fair[row], reason)
        for row in np.flatnonzero(bounds < 1).tolist():
            verdicts[row] = verdicts[row].weighed(1, f"its norm is {1 / bounds[row]:.1f} times the bound")
        if self.watch_only:
            verdicts, shrinks = [_watched(verdict) for verdict in verdicts], np.ones(len(clients))
        notices = list(dict.fromkeys([*self._policy.notices, *self._validation.notices]))
        return Judgement(verdicts, shrinks, notices, findings, signals)

    def _unjudged(self, client: str) -> Verdict:
        if client in self.banned:
            return Verdict(client, Outcome.BANNED, self.banned[client], factor=0)
        return Verdict(client)

    def _verdict(self, client: str, ruling: Ruling, deed: Deed) -> Verdict:
        outcome = Outcome.DOWN_WEIGHTED if ruling.factor else Outcome.DROPPED
        return Verdict(
            client,
            Outcome.BANNED if ruling.banned else outcome,
            reason_of(ruling, deed, self.class_names),
            flip=deed.flip,
            score=ruling.case.score,
            factor=ruling.factor,
        )

    def _parts(self) -> dict[str, Any]:
        return {
            "calibration": self._calibration,
            "background": self._background,
            "cases": self._cases,
            "policy": self._policy,
            "participation": self._participation,
            "validation": self._validation,
        }

    def state(self) -> dict[str, Any]:
        parts = {name: part.state() for name, part in self._parts().items()}
        return {"banned": list(self.banned.items()), "shape": self._shape, **parts}

    def restore(self, state: dict[str, Any]) -> None:
        """Of an earlier version's checkpoint only the bans carry over; see `catch_up`."""
        self.reset()
        self.banned = {c: reason for c, reason in state["banned"] if c not in self.trusted}
        if "background" in state:
            self._shape = state["shape"]
            for name, part in self._parts().items():
                part.restore(state[name])

    def catch_up(self, rounds: Iterable[tuple[int, Evidence]]) -> None:
        """Learn from recorded rounds that this detector did not judge. They lead to no ban by themselves."""
        banned = dict(self.banned)
        for number, evidence in rounds:
            self.banned = {}
            self.judge(number, evidence)
        self.banned = banned


def _watched(verdict: Verdict) -> Verdict:
    if verdict.outcome is Outcome.ACCEPTED:
        return verdict
    return replace(
        verdict, outcome=Outcome.ACCEPTED, reason=f"would be {verdict.outcome}: {verdict.reason}", factor=1
    )
