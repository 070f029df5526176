"""From the running evidence to what becomes of an update: probation, a hold or a ban."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fedcouple.defence.evidence import TINY
from fedcouple.defence.screening.cases import ALLOWANCE, EXPIRY, Case, Cases, joint
from fedcouple.defence.screening.signals.scores import Hypothesis, Scores, signal_of

# In nats. Margins are over the threshold, which the false-alarm rate sets.
OWN_EVIDENCE, OWN_PROOF = 3.0, 9.0  # what a client must show itself, whatever its group shows
GROUP_MARGIN, LONE_MARGIN, PROOF_MARGIN = 5.0, 6.0, 13.0
STRONG = 7.0  # what a client, or two of its group, must show before it is held at all
PAIR_PROOF = 15.0  # from each of only two: the same other inputs at two sites can pass OWN_PROOF
ECHO = 0.75  # a flip echoes on other pairs of classes, with less than this share of its proof
BRAKE, MAX_BRAKE = 2.0, 10.0  # added to the threshold for each client that is in doubt over something else

# Two clients' changes are alike from this cosine: in σ of chance, and at least.
COUPLED, LEAST_COUPLED = 3.2, 0.2
LEAST_SCORE = 1.5  # an update that looks honest itself is let in
LEAST_FACTOR, MOST_FACTOR = 0.2, 0.7  # on probation
# In updates.
FIRST_HOLDS, WEAK_HOLDS, PATIENCE, DIFFUSE_PATIENCE = 2, 6, 20, 4
NEARLY_ALL, ENOUGH_CLIENTS = 0.9, 25
WITNESSES = 64  # more add nothing, and would make a large attack slow to judge

CHANGE_OF_DATA = (
    "Nearly all clients changed in the same way at once. That may be an attack, but is more likely a change "
    "of the data or the task, so their updates are accepted."
)
MAJORITY = (
    "Half of all clients or more show the same signs of poisoning. The data may have changed instead, so "
    "their updates are kept out and no more of them are banned. Name them as trusted if that is so."
)
UNPROVEN = (
    "Some updates are kept out on evidence that a change in their senders' data could also produce. Those "
    "clients are not banned. Name them as trusted if the change is real."
)


@dataclass(frozen=True)
class Ruling:
    """On one update, for one hypothesis."""

    hypothesis: Hypothesis
    case: Case
    excess: float  # the evidence over the threshold
    factor: float  # on its weight; 0 keeps it out
    accomplices: int
    proven: bool
    banned: bool
    renews: bool  # whether the update becomes part of its sender's past, so that the doubt runs out

    @property
    def is_flip(self) -> bool:
        return isinstance(self.hypothesis, tuple)


@dataclass(frozen=True)
class _Group:
    members: dict[str, Case]  # the strongest first
    witnesses: dict[str, Case]  # the members that show proof of it
    threshold: float
    brake: float  # the part of the threshold that other alarms add
    judged: int  # the clients seen since its first case was opened

    @property
    def unanimous(self) -> bool:
        return len(self.members) >= NEARLY_ALL * self.judged > 2


class Policy:
    def __init__(self, cases: Cases, false_alarm_rate: float, *, bans: bool) -> None:
        self._cases, self._rate, self._bans = cases, false_alarm_rate, bans
        self._seen: dict[str, int] = {}  # each client's latest round
        self._doubted: dict[str, int] = {}  # the same, for those in doubt that was never proven

    def begin(self, number: int, clients: list[str], enrolled: int, alike: list[str]) -> None:
        """`alike` are the clients that are known to hold like data."""
        self._number, self._enrolled, self._alike = number, enrolled, alike
        self._seen.update(dict.fromkeys(clients, number))
        self.population = self._seen_since(number - EXPIRY + 1)
        self._doubted = {client: last for client, last in self._doubted.items() if number - last < EXPIRY}
        self.notices: list[str] = []

    def _seen_since(self, number: int) -> int:
        return sum(last >= number for last in self._seen.values())

    def survey(self, signals: Mapping[str, Scores]) -> None:
        """Size up each group, once the round's scores are counted."""
        self._groups: dict[Hypothesis, _Group] = {}
        for hypothesis, cases in self._cases.groups.items():
            if signal_of(hypothesis) not in signals:
                continue  # as when a run goes on under noise
            ranked = sorted(cases.items(), key=lambda entry: -entry[1].evidence)
            if members := {client: case for client, case in ranked if case.evidence > OWN_EVIDENCE}:
                # Alarms on unrelated matters mean an unruly federation, where each exclusion breeds the next.
                brake = min(BRAKE * len(self._doubted.keys() - cases.keys()), MAX_BRAKE)
                threshold = math.log(signals[signal_of(hypothesis)].searched / self._rate) - ALLOWANCE + brake
                judged = self._seen_since(min(case.since for case in members.values()))
                witnesses = {c: case for c, case in members.items() if case.proof > OWN_PROOF}
                self._groups[hypothesis] = _Group(members, witnesses, threshold, brake, judged)
        unanimous = [g.judged for g in self._groups.values() if g.unanimous]
        self._unanimous = bool(unanimous)
        self._data_changed = max(unanimous, default=0) >= min(self._enrolled, ENOUGH_CLIENTS)
        held = {c for group in self._groups.values() for c, case in group.members.items() if case.firm}
        self._majority = 2 * len(held) >= max(self.population, self._enrolled)

    def rule(self, client: str, row: int, signals: Mapping[str, Scores]) -> Ruling | None:
        """The sternest ruling on an update."""
        cases = self._cases.of(client)
        if not cases:
            return None
        diffuse = any(scores.diffuse[row] for scores in signals.values())
        diffuse |= any(case.diffuse for case in cases.values())
        holds = 1 + max(case.holds for case in cases.values())
        rulings = [
            ruling
            for hypothesis, case in cases.items()
            if case.latest == self._number and case.evidence > OWN_EVIDENCE and case.score >= LEAST_SCORE
            if (ruling := self._rule(client, hypothesis, signals[signal_of(hypothesis)], row, holds, diffuse))
        ]
        if not rulings:
            return None
        ruling = max(
            rulings, key=lambda r: (r.banned, r.proven, -r.factor, not r.renews, r.is_flip, r.excess)
        )
        if ruling.banned:
            # It can never clear its other cases now, and they would lend weight to others' for good.
            least = max(OWN_PROOF, ECHO * max(case.proof for case in cases.values()))
            for case in cases.values():
                case.evidence *= case.proof >= least or case is ruling.case
        if ruling.proven:
            self._doubted.pop(client, None)
        else:
            self._doubted[client] = self._number
        if not ruling.factor and holds > FIRST_HOLDS and (self._majority or not ruling.proven):
            self.notices.append(MAJORITY if self._majority else UNPROVEN)
        return ruling

    def _rule(
        self, client: str, hypothesis: Hypothesis, scores: Scores, row: int, holds: int, diffuse: bool
    ) -> Ruling | None:
        group = self._groups[hypothesis]
        case = group.members[client]
        others = [other for other in islice(group.members.values(), WITNESSES) if other is not case]
        excess = case.evidence + joint((o.evidence for o in others), self.population) - group.threshold
        if excess <= 0 and not case.firm:
            return None
        if self._data_changed and (group.unanimous or not case.firm):
            self.notices.append(CHANGE_OF_DATA)
            case.firm = False
            return None

        if case.direction is None:
            case.direction = scores.direction[row] / (np.linalg.norm(scores.direction[row]) + TINY)
        case.holds, case.diffuse = holds, diffuse and not case.firm
        explained = self._unanimous or (diffuse and isinstance(hypothesis, tuple))
        proven = not explained and self._proven(client, hypothesis, specific=scores.specific)
        allies = joint((o.evidence for o in others if _coupled(hypothesis, case, o)), self.population)
        concerted = allies > OWN_EVIDENCE and case.evidence + allies > group.threshold + GROUP_MARGIN
        # Many faint scores add up as well where honest clients merely fall into two kinds.
        runner_up = sorted([0, *(member.evidence for member in [case, *others])])[-2]
        concerted &= runner_up > OWN_PROOF
        blatant = scores.specific and case.proof > group.threshold + LONE_MARGIN
        case.firm |= proven or (not diffuse and (concerted or blatant))

        weak = holds > WEAK_HOLDS and case.evidence < OWN_PROOF and not proven
        alarming = excess > GROUP_MARGIN and max(case.evidence, runner_up) > STRONG
        held = (case.firm and not weak) or (holds <= FIRST_HOLDS and alarming)
        return Ruling(
            hypothesis,
            case,
            excess,
            factor=0 if held else min(max(MOST_FACTOR * math.exp(-excess / 4), LEAST_FACTOR), MOST_FACTOR),
            accomplices=len(group.members) - 1,
            proven=proven,
            banned=self._bans and proven and holds > 1 and not self._majority,
            renews=not held and holds > (DIFFUSE_PATIENCE if diffuse else PATIENCE),
        )

    def _proven(self, client: str, hypothesis: Hypothesis, *, specific: bool) -> bool:
        group = self._groups[hypothesis]
        if client not in group.witnesses or len(group.witnesses) < (2 if specific else 3):
            return False
        leading = dict(islice(group.witnesses.items(), WITNESSES))
        is_pair = len(leading) == 2
        if is_pair and min(case.proof for case in leading.values()) < PAIR_PROOF:
            return False
        # Sites that are unlike the rest may be the only ones to hold some examples. Keeping them out then
        # makes proof, so two must have shown it while they were in, or be like the rest but for the flip.
        least = OWN_PROOF if is_pair else STRONG
        credible = [
            case.proof_inside > least or (name in self._alike and _confined(hypothesis, case))
            for name, case in leading.items()
        ]
        if sum(credible) < 2:
            return False
        support = joint((case.proof for name, case in leading.items() if name != client), self.population)
        return group.members[client].proof + support >= group.threshold + group.brake + PROOF_MARGIN

    def forget(self, client: str) -> None:
        self._doubted.pop(client, None)

    def state(self) -> dict[str, Any]:
        return {"seen": list(self._seen.items()), "doubted": list(self._doubted.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._seen, self._doubted = dict(state["seen"]), dict(state["doubted"])


def _confined(hypothesis: Hypothesis, case: Case) -> bool:
    """Whether most of the change in balance lay in a flip's two classes. New inputs move many."""
    if isinstance(hypothesis, str) or case.direction is None:
        return False
    return bool((case.direction[list(hypothesis)] ** 2).sum() > 0.5)


def _coupled(hypothesis: Hypothesis, case: Case, other: Case) -> bool:
    """A flip says itself which way its clients move. Other changes must be coupled."""
    if isinstance(hypothesis, tuple):
        return True
    if case.direction is None or other.direction is None:
        return False
    return bool(other.direction @ case.direction > max(COUPLED / len(case.direction) ** 0.5, LEAST_COUPLED))
