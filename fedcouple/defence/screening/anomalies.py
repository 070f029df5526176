"""Signs that an update did not come from ordinary training, and the bound on its norm."""

import numpy as np

from fedcouple.coupling.robust import MAD_TO_SIGMA, centre_and_spread, middle
from fedcouple.defence.screening.traits import Traits

ALARM = 5.0
MIN_NORM_RATIO = 3.0
MIN_ECHOES = 4
RECENT = 32  # updates

DESCRIPTIONS = {
    "layers": "spreads its change over the layers unlike other clients",
    "growth": "undoes what other clients learn",
    "echo": "bears no likeness to its own earlier update",
}


def _beyond_the_round(scores: np.ndarray) -> np.ndarray:
    """What every update of a round shows is a change of regime, such as a new learning rate."""
    known = scores[~np.isnan(scores)]
    return scores - max(known.min(), 0) if len(known) > 2 else scores


def _shortfall(values: np.ndarray, reference: np.ndarray, floor: float) -> np.ndarray:
    """How far below the reference each value lies, for those that have lost most of what is usual.

    These quantities drift as training goes on, so the spread comes from successive differences.
    """
    centre = middle(reference[-RECENT:])
    spread = MAD_TO_SIGMA * middle(np.abs(np.diff(reference))) / 2**0.5
    scores = _beyond_the_round((centre - values) / max(spread, floor))
    return np.where((centre > 0) & (values < centre / 4), scores, 0)


def score_anomalies(traits: Traits, reference: Traits, *, plenary: bool) -> dict[str, np.ndarray]:
    """Each kind's score for each update, in σ. In a plenary round it must stand out from that round too."""
    scores = _against(traits, reference)
    if plenary:
        within = _against(traits, traits)
        scores = {kind: np.minimum(score, within.get(kind, 0)) for kind, score in scores.items()}
    caution = 1 + 4 / len(reference["growth"])
    return {kind: score / caution for kind, score in scores.items()}


def _against(traits: Traits, reference: Traits) -> dict[str, np.ndarray]:
    centre, spread = centre_and_spread(reference["layers"])
    scores = {
        "layers": _beyond_the_round(
            (np.abs(traits["layers"] - centre) / np.maximum(spread, 0.12)).max(axis=1)
        ),
        "growth": _shortfall(traits["growth"], reference["growth"], floor=0.005),
    }
    echoes = reference["echo"][~np.isnan(reference["echo"])]
    if len(echoes) >= MIN_ECHOES:
        scores["echo"] = _shortfall(traits["echo"], echoes, floor=0.15)
    return scores


def norm_limit(traits: Traits, reference: Traits) -> float:
    """The largest norm that passes unshrunk."""
    centre, spread = centre_and_spread(reference["log_norm"])
    # When the whole round is larger than the reference, that too is a change of regime.
    smallest = traits["log_norm"].min() if len(traits["log_norm"]) > 2 else centre
    return float(np.exp(max(centre, smallest) + max(3 * spread, np.log(MIN_NORM_RATIO))))
