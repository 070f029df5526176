"""Scores each update's pull on each pair of classes against the reference."""

import math
from dataclasses import dataclass

import numpy as np

from fedcouple.coupling.pull import pair_contrast
from fedcouple.coupling.robust import centre_and_spread, middle
from fedcouple.defence.evidence import TINY, Evidence
from fedcouple.defence.screening.reference import Reference
from fedcouple.defence.screening.traits import Traits

FALSE_ALARM_RATE = 0.003  # for each update, were the scores normal
RIDGE = 0.1
FEW_CLASSES = 5


@dataclass(frozen=True)
class FlipScores:
    """Scores in σ, indexed by update and pair. A pair's source is the class that the update drains."""

    scores: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    doubtful: np.ndarray  # the update could as well be correcting the model
    alarm: float  # the score that honest updates rarely reach on any pair


def _whitening(response: np.ndarray) -> np.ndarray:
    """Discounts the exchanges between classes that honest clients make all the time."""
    grams = response @ response.mT
    shape = (grams / (np.trace(grams, axis1=1, axis2=2)[:, None, None] + TINY)).mean(axis=0)
    return np.linalg.inv(shape * len(shape) + RIDGE * np.eye(len(shape))).astype(np.float32)


def score_flips(evidence: Evidence, traits: Traits, reference: Reference) -> FlipScores:
    known, listed = len(reference), evidence.shortlist.shape[1]
    first, second = np.triu_indices(listed, k=1)
    response = np.concatenate([reference.traits["response"], traits["response"]])
    rise = np.concatenate([reference.traits["rise"], traits["rise"]])
    same_pairs = listed == evidence.classes
    if same_pairs:
        whitening = _whitening(response[:known])
        response, lift = whitening @ response, rise @ whitening
    else:
        lift = rise
    pulls = -pair_contrast(response)[:, first, second]
    toward_second = lift[:, second] - lift[:, first]

    # Shortlists name other classes in each update, so there only the strongest pulls are comparable.
    centre, spread = centre_and_spread(pulls[:known] if same_pairs else pulls[:known].reshape(-1, 1))
    if same_pairs and listed >= FEW_CLASSES:
        spread = np.maximum(spread, _spread_from_other_pairs(spread, first, second, listed))
    spread = spread + 1e-3 * np.abs(pulls[:known]).mean() + 1e-9
    scores = (pulls - centre) / spread
    if listed >= FEW_CLASSES:
        scores -= middle(scores.T)[:, None]  # what an update does to all pairs alike is no flip
    scores = np.minimum(scores, pulls / spread + 2)  # nor is pushing two classes apart less than others do

    usual, variation = centre_and_spread(scores[:known].max(axis=1))
    by_chance = math.sqrt(2 * math.log(len(first) / FALSE_ALARM_RATE))
    alarm = max(by_chance, float(usual + 4 * variation)) * (1 + 4 / known)

    forward = toward_second[known:] >= 0
    sources, targets = np.where(forward, first, second), np.where(forward, second, first)
    doubtful = np.zeros(forward.shape, bool)
    if same_pairs:
        # Where nearly everyone moves the same way, the model is what is wrong.
        agreeing = (toward_second[:known] > 0).mean(axis=0)
        doubtful = np.where(forward, agreeing, 1 - agreeing) > 0.8
        doubtful |= np.take_along_axis(_held_by_no_other(rise[:known], reference, evidence), targets, axis=1)
    return FlipScores(
        scores=scores[known:],
        sources=np.take_along_axis(evidence.shortlist, sources, axis=1),
        targets=np.take_along_axis(evidence.shortlist, targets, axis=1),
        doubtful=doubtful,
        alarm=alarm,
    )


def _spread_from_other_pairs(
    spread: np.ndarray, first: np.ndarray, second: np.ndarray, classes: int
) -> np.ndarray:
    """Each pair's spread as its two classes' other pairs suggest it: a floor under chance underestimates."""
    variances = np.zeros((classes, classes))
    variances[first, second] = variances[second, first] = spread**2
    totals = variances.sum(axis=1)
    own = (totals - totals.sum() / (2 * classes - 2)) / (classes - 2)
    return 0.85 * np.sqrt(np.maximum(own[first] + own[second], 0))


def _held_by_no_other(rise: np.ndarray, reference: Reference, evidence: Evidence) -> np.ndarray:
    """For each update and class, whether no other client has been seen to raise that class.

    The only holder of a class takes examples from whichever class the model mistakes them for.
    """
    raises = rise > 0.05 * np.abs(rise).max(axis=1, keepdims=True)
    others = np.array(evidence.clients)[:, None] != np.array(reference.clients)
    return others.astype(np.float32) @ raises.astype(np.float32) == 0
