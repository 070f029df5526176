"""Signals turn a round's evidence into standard scores. They keep no state and decide nothing."""

from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.calibration import Calibration
from fedcouple.defence.screening.residuals import Residuals
from fedcouple.defence.screening.signals.coupling import score_residuals
from fedcouple.defence.screening.signals.flips import score_flips
from fedcouple.defence.screening.signals.scores import Scores
from fedcouple.defence.screening.signals.unlearning import score_unlearning


def score_all(evidence: Evidence, calibration: Calibration, residuals: Residuals | None) -> dict[str, Scores]:
    signals: list[Scores] = [score_unlearning(evidence, calibration)]
    if residuals:
        signals.append(score_residuals(residuals, calibration))
    if evidence.classes:
        signals.append(score_flips(evidence, calibration, signals[0].suspicion))
    return {scores.name: scores for scores in signals}
