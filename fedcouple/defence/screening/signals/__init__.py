"""Signals turn a round's evidence into standard scores. They keep no state and decide nothing."""

from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.calibration import Calibration
from fedcouple.defence.screening.signals.flips import score_flips
from fedcouple.defence.screening.signals.scores import Scores
from fedcouple.defence.screening.signals.unlearning import score_unlearning


def score_all(evidence: Evidence, calibration: Calibration) -> dict[str, Scores]:
    signals = [unlearning := score_unlearning(evidence, calibration)]
    if evidence.classes:
        signals.append(score_flips(evidence, calibration, unlearning.suspicion))
    return {scores.name: scores for scores in signals}
