"""What earlier updates do not explain, in any layer: whether clients share it, and how much of it there is.

Accomplices are λ-Coupled in that residual. If they add noise or split the poison to hide it, it grows. Both
count toward one hypothesis, or attackers could halve the evidence by taking turns between the two.
"""

from dataclasses import dataclass

import numpy as np

from fedcouple.defence.evidence import TINY
from fedcouple.defence.screening.calibration import Calibration
from fedcouple.defence.screening.residuals import Residuals
from fedcouple.defence.screening.signals.scores import Scores

COUPLING = "coupling"
ROUNDS = 6  # what is usual drifts as the background fills
OWN_SHARE = 0.75  # how much of what a client usually shows beyond the others is expected of it again
LEAST_SPREAD, LEAST_SIZE_SPREAD = 0.05, 0.1  # of Fisher's z of a cosine, and of the logarithm of a size
SPREAD_PER_COUPLING = 0.25  # honest residuals that are often alike have few dimensions, and heavy tails
SIZE_WEIGHT, MOST_PER_COUPLING = 0.7, 2.0
SHARED = 3.0
PLAINLY_COUPLED = 3.0  # the score from which an update is called coupled, however large its residual
GAIN, NOVELTY_GAIN = 1.3, 1.3  # one honest update in a thousand then scores about 3


@dataclass(frozen=True)
class LayerScores(Scores):
    by_layer: np.ndarray  # the coupling alone
    coupled: np.ndarray  # by update: whether its residual is shared, or else only large


def score_residuals(residuals: Residuals, calibration: Calibration) -> LayerScores:
    known = residuals.known

    def standardised(name: str, values: np.ndarray, least: float, per_usual: float = 0) -> np.ndarray:
        usual = calibration.mean(name, values, ROUNDS, among=known)
        valid = known & usual.any()
        own = calibration.lasting(f"{name} excess", (values - usual) * valid[:, None])
        changes = values - usual - OWN_SHARE * np.maximum(own, 0) * calibration.has(f"{name} excess")[:, None]
        spread = calibration.spread(f"{name} spread", changes, among=valid)
        scores = changes / np.sqrt(spread**2 + least**2 + (per_usual * usual) ** 2)
        # What four fifths of a round show, up to a point, is the model's doing.
        shared = np.sort(scores[known], axis=0)[known.sum() // 5].clip(0, SHARED) if known.sum() > 2 else 0
        return scores - shared

    size = np.log(residuals.sizes + 0.02) + calibration.gain("layer norms", residuals.norms).clip(max=1)
    size = standardised("residual", size, LEAST_SIZE_SPREAD) * known[:, None]
    fisher = np.arctanh(residuals.coupling.clip(0, 0.99))
    coupling = standardised(COUPLING, fisher, LEAST_SPREAD, SPREAD_PER_COUPLING)
    # Honest clients undo what is new in the model together, be it a lurch or poison.
    coupling *= 1 - np.clip(residuals.undoing / (residuals.coupling + TINY), 0, 1)
    both = (coupling + SIZE_WEIGHT * size) / np.hypot(1, SIZE_WEIGHT)
    coupling = GAIN * np.minimum(both, MOST_PER_COUPLING * np.maximum(coupling, 0))
    novelty = NOVELTY_GAIN * (size.max(axis=1) + size.mean(axis=1)) / 2 / calibration.unrest[:, 0]
    strongest = coupling.max(axis=1)
    suspicion = np.maximum(strongest, novelty)[:, None]
    coupled = strongest >= np.minimum(novelty, PLAINLY_COUPLED)
    strengths = np.where(coupled[:, None], coupling, size).clip(min=0)
    return LayerScores(
        COUPLING,
        suspicion,
        proof=np.zeros_like(suspicion),  # sites whose data changed show all of this too
        likeness=suspicion,
        direction=(residuals.directions * strengths[..., None]).reshape(len(known), -1),
        specific=False,
        diffuse=np.zeros(len(known), bool),
        by_layer=coupling,
        coupled=coupled,
    )
