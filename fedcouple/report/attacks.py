"""Groups and dates what the detector finds in a replay. What counts as proof is the detector's business."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.cases import OPENING
from fedcouple.defence.screening.policy import WEAK_HOLDS
from fedcouple.defence.screening.reasons import Deed
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.screening.signals.flips import FlipScores
from fedcouple.defence.screening.signals.scores import FLIPS, Flip
from fedcouple.defence.verdicts import Verdict

Rounds = Iterable[tuple[int, Evidence]]


@dataclass(frozen=True)
class Culprit:
    client: str
    since: int
    flagged: list[int]  # the rounds in which its update was in doubt
    strongest: float  # its highest score
    reason: str  # of that update


@dataclass(frozen=True)
class Finding:
    """One attack."""

    flip: Flip | None  # None where no classes can be named
    many_sources: bool  # the flip's target draws on many classes, as a backdoor's does
    since: int
    culprits: list[Culprit]
    suspects: list[str]  # in doubt for the same thing, without proof

    @property
    def clients(self) -> list[str]:
        return [culprit.client for culprit in self.culprits]


@dataclass(frozen=True)
class _Doubt:
    number: int
    verdict: Verdict
    deed: Deed
    since: int  # when its case was opened
    proven: bool
    firm: bool

    @property
    def kind(self) -> Flip | int | None:
        return self.deed.flip[1] if self.deed.flip and self.deed.many_sources else self.deed.flip


@dataclass
class Replay:
    """What a fresh detector makes of recorded rounds. It bans nobody, so that it sees every update."""

    verdicts: dict[int, list[Verdict]] = field(default_factory=dict)
    calibrated_from: int | None = None
    has_head: bool = False
    doubts: dict[str, list[_Doubt]] = field(default_factory=lambda: defaultdict(list))  # by client

    @property
    def held(self) -> dict[str, int]:
        """The clients that it would keep out, or on a long probation, each with the round from which."""
        held = {}
        for client, doubts in self.doubts.items():
            if len(firm := [doubt.number for doubt in doubts if doubt.firm]) > 1:
                held[client] = firm[0]
            elif len(doubts) > WEAK_HOLDS:
                held[client] = doubts[0].number
        return held

    def coupled_layers(self, clients: Iterable[str]) -> list[str]:
        """The layers in which these clients are coupled, if that is what most doubts about them rest on."""
        deeds = [doubt.deed for client in clients for doubt in self.doubts[client]]
        layers = Counter(layer for deed in deeds if deed.coupled for layer in deed.layers)
        return [layer for layer, count in layers.most_common() if 2 * count > len(deeds)]


def by_name(client: str) -> tuple[int, str]:
    """Puts client-2 before client-10."""
    return len(client), client


def replay(rounds: Rounds, screen: Screen) -> Replay:
    found = Replay()
    for number, evidence in rounds:
        if screen.calibrated and found.calibrated_from is None:
            found.calibrated_from = number
        judged = screen.judge(number, evidence)
        found.verdicts[number] = judged.verdicts
        found.has_head |= evidence.classes > 0
        for verdict in judged.verdicts:
            if verdict.client in judged.findings:
                ruling, deed = judged.findings[verdict.client]
                doubt = _Doubt(number, verdict, deed, ruling.case.since, ruling.proven, ruling.case.firm)
                found.doubts[verdict.client].append(doubt)
    return found


def _culprit(client: str, doubts: Sequence[_Doubt]) -> Culprit:
    since = min(doubt.since for doubt in doubts if doubt.proven)
    doubts = [doubt for doubt in doubts if doubt.number >= since]
    strongest = max((doubt.verdict for doubt in doubts), key=lambda verdict: verdict.score or 0)
    return Culprit(
        client, doubts[0].number, [d.number for d in doubts], strongest.score or 0, strongest.reason
    )


def findings_of(found: Replay) -> list[Finding]:
    """The attacks, earliest first."""
    proven: dict[Flip | int | None, dict[str, _Doubt]] = defaultdict(dict)
    # One flip is one attack, though its group's first member is judged before the others' sources are known.
    votes = Counter((d.deed.flip, d.kind) for doubts in found.doubts.values() for d in doubts if d.proven)
    kinds = dict(flip_and_kind for flip_and_kind, _ in reversed(votes.most_common()))
    for client, doubts in found.doubts.items():
        for doubt in doubts:
            if doubt.proven:
                proven[kinds[doubt.deed.flip]].setdefault(client, doubt)
    findings: list[Finding] = []
    for kind, firsts in sorted(proven.items(), key=lambda entry: (entry[0] is None, -len(entry[1]))):
        # A flip also echoes on other pairs of classes and on the update as a whole.
        named = {client for finding in findings for client in finding.clients}
        deed = min(firsts.values(), key=lambda doubt: doubt.kind != kind).deed
        apart = deed.flip and not any(set(deed.flip) & set(f.flip or ()) for f in findings)
        if firsts.keys() <= named and not apart:
            continue
        culprits = [_culprit(client, found.doubts[client]) for client in sorted(firsts, key=by_name)]
        alike = {c for c, doubts in found.doubts.items() if any(d.kind == kind for d in doubts)}
        since = min(culprit.since for culprit in culprits)
        suspects = sorted(alike - firsts.keys() - named, key=by_name)
        findings.append(Finding(deed.flip, deed.many_sources, since, culprits, suspects))
    return sorted(findings, key=lambda finding: finding.since)


def backdated(findings: Sequence[Finding], rounds: Rounds, screen: Screen) -> list[Finding]:
    """Looks back for each flip's beginning, which can lie before the first alarm.

    The detector must search all pairs and clients. Once those are known, far weaker evidence is enough.
    """
    leanings: list[list[tuple[int, str, float]]] = [[] for _ in findings]
    flips = [(finding, each) for finding, each in zip(findings, leanings, strict=True) if finding.flip]
    for number, evidence in rounds if flips else ():
        scores = screen.judge(number, evidence).signals.get(FLIPS)
        for row, client in enumerate(evidence.clients):
            for finding, each in flips:
                if client in finding.clients and isinstance(scores, FlipScores) and finding.flip:
                    column = scores.column(row, finding.flip)
                    each.append((number, client, 0 if column is None else float(scores.leaning[row, column])))
    return [_dated(finding, each) for finding, each in zip(findings, leanings, strict=True)]


def _dated(finding: Finding, leanings: list[tuple[int, str, float]]) -> Finding:
    """The likeliest round from which the named clients leaned as they do now, and not as their peers do."""
    if not leanings:
        return finding
    numbers, clients, values = (np.array(column) for column in zip(*leanings, strict=True))
    measured = values != 0  # there is no leaning before there are peers
    before = measured & (numbers < finding.since)
    # Attackers lean back as well while a model that they overshot recovers, and that is not their poison.
    leaning = values[(numbers >= finding.since) & (values > 0)]
    halfway = np.median(leaning) / 2 if len(leaning) else 0
    gains = np.bincount(numbers[before], values[before] - halfway, finding.since + 1)
    since = finding.since - int(np.cumsum(gains[::-1]).argmax())

    # A round is clean only if these clients were seen before it to be like the others.
    earlier = measured & (numbers < since)
    means = [values[earlier & (clients == client)].mean() for client in set(clients[earlier])]
    if not means or sum(means) > OPENING * len(means) ** 0.5:
        since = 1
    culprits = [
        replace(c, since=int(numbers[(clients == c.client) & (numbers >= since)].min(initial=c.since)))
        for c in finding.culprits
    ]
    return replace(finding, since=since, culprits=culprits if since < finding.since else finding.culprits)
