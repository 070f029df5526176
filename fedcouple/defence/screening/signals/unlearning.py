"""Updates that stop resembling their sender's own, and work against what the model has learned.

It reads every layer, and so needs no output layer.
"""

import numpy as np

from fedcouple.defence.evidence import TINY, Evidence
from fedcouple.defence.screening.calibration import Calibration
from fedcouple.defence.screening.signals.scores import Scores

UNLEARNING = "unlearning"
NOVELTY = 0.25  # the least spread of the logarithm of an update's distance from its sender's past


def score_unlearning(evidence: Evidence, calibration: Calibration) -> Scores:
    known = calibration.known[:, None]

    def beyond_the_round(scores: np.ndarray) -> np.ndarray:
        return (scores - max(calibration.calm(scores), 0)) / calibration.unrest

    # Honest training lengthens the weights, and labels that contradict the model shorten them.
    trained = (evidence.layer_norms > 0).astype("f")
    growth = evidence.growth[:, None] / (trained.mean(axis=1, keepdims=True) + TINY)
    # Growth falls as training goes on, so an old past can overstate what a client would show now.
    recent = calibration.mean("recent growth", growth, rounds=4)
    lost = np.minimum(calibration.past("growth", growth), np.maximum(recent, growth)) - growth
    within = calibration.spread("growth", lost) + 1e-3
    lost = beyond_the_round(lost / within)

    sketch = evidence.sketch / calibration.sizes("norm", np.linalg.norm(evidence.sketch, axis=1))
    before = calibration.past("sketch", sketch)
    distance = np.log(np.linalg.norm(sketch - before, axis=1, keepdims=True) + 1e-3)
    distance = np.where(known, distance, calibration.mean("distance", distance, among=calibration.known))
    novelty = np.maximum(distance - calibration.past("distance", distance), 0)
    novelty = beyond_the_round(novelty / np.maximum(2**0.5 * calibration.spread("novelty", novelty), NOVELTY))
    suspicion = np.maximum((lost + novelty) / 2**0.5, novelty - 1)

    # New data can do all of that. It does not turn an update around, or halt the training of a layer.
    between = calibration.peers("growth", growth)[1]
    turned = (np.vecdot(sketch, before)[:, None] < 0) & (growth < -recent / 4)
    halted = (calibration.past("trained", trained) - trained > 0.5).any(axis=1, keepdims=True)
    proof = 2 * lost * (turned | (halted & (growth < recent / 4))) * (recent > within)
    return Scores(
        UNLEARNING,
        np.maximum(suspicion, proof),
        proof,
        likeness=(recent - growth) / np.sqrt(between**2 + within**2 / 2),
        direction=np.where(known, sketch - before, sketch),
        specific=False,
        diffuse=np.zeros(len(sketch), bool),
    )
