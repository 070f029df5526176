"""Says in words what the evidence shows, and no more."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fedcouple.coupling.robust import middle
from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.cases import Case
from fedcouple.defence.screening.policy import Ruling
from fedcouple.defence.screening.signals.coupling import LayerScores
from fedcouple.defence.screening.signals.scores import Flip, Scores
from fedcouple.defence.verdicts import class_name

BYSTANDER = 0.35  # a class whose balance moves less than this share of the largest move
TAKEN = 0.55  # the share of the greatest loss that a class must gain to be named in the target's place
EXCHANGE_FROM = 5  # outputs


@dataclass(frozen=True)
class Deed:
    """What an update does. Without a flip, it only works against the model."""

    flip: Flip | None = None
    many_sources: bool = False  # the target draws on all classes, as a backdoor's does
    layers: tuple[str, ...] = ()  # in which it holds something that earlier updates do not explain
    coupled: bool = False  # other clients' updates hold the same

    def describe(self, names: Sequence[str] | None) -> str:
        if self.layers:
            relation = (
                "is coupled with other clients' updates" if self.coupled else "is unlike all earlier updates"
            )
            return f"{relation} in {', '.join(self.layers)}"
        if self.flip is None:
            return "breaks with its sender's earlier updates or works against the model"
        source, target = (class_name(index, names) for index in self.flip)
        return f"pulls {'many classes' if self.many_sources else source} toward {target}"


def deed_of(
    ruling: Ruling, group: Sequence[Case], scores: Scores, evidence: Evidence, row: int, *, classifier: bool
) -> Deed:
    """Classes are named only where the outputs are known to be classes, or behave as only classes do."""
    if isinstance(scores, LayerScores) and ruling.case.direction is not None:
        strengths = np.linalg.norm(ruling.case.direction.reshape(len(evidence.layers), -1), axis=1)
        layers = tuple(compress(evidence.layers, strengths > BYSTANDER * strengths.max()))
        return Deed(layers=layers, coupled=bool(scores.coupled[row]))
    if isinstance(ruling.hypothesis, str) or not (classifier or evidence.classifies):
        return Deed()
    balance = np.mean([case.direction for case in group if case.direction is not None], axis=0)
    balance -= middle(balance)
    # A drained class stands out most against classes that it is never confused with.
    source, target = ruling.hypothesis
    if balance[target] < BYSTANDER * balance.max() and balance.max() > -TAKEN * balance.min():
        target = int(balance.argmax())
    if balance[source] > BYSTANDER * balance.min():
        source = int(balance.argmin())
    lost, gained = -balance[source], balance[target]

    rows = evidence.row_sketches[row]
    softmax = np.sum(rows.sum(axis=0) ** 2) < 0.05 * np.sum(rows**2)  # its gradients sum to 0 over the rows
    exchange = evidence.classes >= EXCHANGE_FROM and min(lost, gained) > BYSTANDER * max(lost, gained)
    if source == target or not (classifier or softmax or exchange):
        return Deed()
    return Deed((source, target), many_sources=bool(lost < BYSTANDER * gained and evidence.classes > 3))


def reason_of(ruling: Ruling, deed: Deed, names: Sequence[str] | None) -> str:
    company = {0: "on its own", 1: "as does 1 other client"}.get(
        ruling.accomplices, f"as do {ruling.accomplices} other clients"
    )
    if ruling.proven:
        consequence = "honest data does not explain this"
    elif ruling.factor:
        consequence = "on probation, since its data may have changed"
    else:
        consequence = "held, though its data may have changed"
    return f"{deed.describe(names)}, score {ruling.case.score:.1f}, {company}; {consequence}"
