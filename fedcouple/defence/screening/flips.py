"""Scores each update's pull on each pair of classes against the reference, in two views.

The pooled view holds the plain pull against the spread that most pairs have. Attackers on one pair
cannot widen that, so it works even when they have been there from the first round. The paired view
first discounts the exchanges that honest clients make all the time, then holds each pair against its
own spread. It sees small flips between classes that are never confused, whatever the clients' skew.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedcouple.coupling.pull import pair_contrast
from fedcouple.coupling.robust import centre_and_spread, middle
from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.reference import Reference
from fedcouple.defence.screening.traits import Traits, is_plenary

FALSE_ALARM_RATE = 0.003  # for each update, were the scores normal
RIDGE = 0.3
MANY_CLASSES = 5  # from here on, most pairs involve neither class of a flip
CALM = 1.3  # rounds differ by this factor by chance
MIN_CHANGES = 24
SMALL = 1e-12


@dataclass(frozen=True)
class FlipScores:
    """Scores in σ, indexed by update and pair. A pair's source is the class that the update drains."""

    scores: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    doubtful: np.ndarray  # the update could as well be correcting the model
    alarm: float  # the score that honest updates rarely reach on any pair


def score_flips(evidence: Evidence, traits: Traits, reference: Reference, rare: np.ndarray) -> FlipScores:
    """`rare` marks, for each update, the classes that hardly any other client holds."""
    known, listed = len(reference), evidence.shortlist.shape[1]
    first, second = np.triu_indices(listed, k=1)
    pull, response, rise, shift, head_norm = (
        np.concatenate([reference.traits[name], traits[name]])
        for name in ("pull", "response", "rise", "shift", "head_norm")
    )
    sizes = _sizes(head_norm, known)
    same_pairs = listed == evidence.classes  # shortlists name other classes in each update
    scores = _standardised(pull / sizes[:, None], known, listed, pooled=True, same_pairs=same_pairs)
    lift = rise
    if same_pairs:
        whitening = _whitening(response[:known])
        discounted = -pair_contrast(whitening @ response)[:, first, second] / sizes[:, None]
        scores = np.maximum(scores, _standardised(discounted, known, listed, pooled=False, same_pairs=True))
        lift = rise @ whitening

    if is_plenary(evidence):
        scores[known:] = np.maximum(
            scores[known:], _within_round(pull[known:] / sizes[known:, None], listed, same_pairs)
        )

    toward_second = lift[:, second] >= lift[:, first]
    if same_pairs and not is_plenary(evidence):
        changes = (shift[:, second] - shift[:, first]) / sizes[:, None]
        scores = _with_change_of_habit(scores, changes, toward_second, known)

    usual = float(middle(scores[:known].max(axis=1)))  # more than chance explains where tails are heavy
    by_chance = math.sqrt(2 * math.log(len(first) / FALSE_ALARM_RATE))
    alarm = max(by_chance, 1.5 * usual) * (1 + 2 / known)

    forward = toward_second[known:]
    sources, targets = np.where(forward, first, second), np.where(forward, second, first)
    doubtful = np.zeros(forward.shape, bool)
    if same_pairs:
        # Where nearly everyone moves the same way, it is the model that is wrong.
        agreeing = toward_second[:known].mean(axis=0)
        doubtful = np.where(forward, agreeing, 1 - agreeing) > 0.8
        # The only holder of a class takes examples from whichever class the model mistakes them for.
        doubtful |= np.take_along_axis(rare, targets, axis=1)
    return FlipScores(
        scores=scores[known:],
        sources=np.take_along_axis(evidence.shortlist, sources, axis=1),
        targets=np.take_along_axis(evidence.shortlist, targets, axis=1),
        doubtful=doubtful,
        alarm=alarm,
    )


def _sizes(norms: np.ndarray, known: int) -> np.ndarray:
    """Halfway between an update's own size and the typical one.

    Dividing by its own size would cancel client sizes and boosting, but a flip also makes an update large.
    When the whole round is larger than the reference, the learning rate has changed.
    """
    typical = np.full(len(norms), middle(norms[:known]))
    if len(norms) - known > 2:
        typical[known:] = max(typical[0], norms[known:].min())
    return np.sqrt(norms * typical) + SMALL


def _whitening(response: np.ndarray) -> np.ndarray:
    """The inverse of how the rows of honest updates move together."""
    grams = response @ response.mT
    shape = (grams / (np.trace(grams, axis1=1, axis2=2)[:, None, None] + SMALL**2)).mean(axis=0)
    return np.linalg.inv(shape * len(shape) + RIDGE * np.eye(len(shape))).astype(np.float32)


def _standardised(
    pulls: np.ndarray, known: int, classes: int, *, pooled: bool, same_pairs: bool, floor: float = 0.001
) -> np.ndarray:
    # What an update does to all pairs alike, as early training does, is no flip.
    relative = pulls - middle(pulls.T)[:, None] if classes >= MANY_CLASSES else pulls
    centre, spread = centre_and_spread(relative[:known] if same_pairs else relative[:known].reshape(-1, 1))
    if pooled:
        spread = np.sort(spread)[len(spread) * 3 // 5]
    else:
        for _ in range(2):  # a winsorised deviation is steadier than the median one
            spread = 1.03 * np.sqrt(
                np.minimum((relative[:known] - centre) ** 2, (2.5 * spread) ** 2).mean(axis=0)
            )
    spread = np.maximum(spread, floor * np.abs(pulls[:known]).mean()) + SMALL
    # Pushing two classes apart less than others do is no flip either.
    scores = np.minimum(relative - centre, 3 * pulls) / spread
    if classes >= MANY_CLASSES and len(pulls) - known > 2:
        scores[known:] /= _unrest(middle(np.abs((relative - centre) / spread).T), known)
    return scores


def _within_round(pulls: np.ndarray, classes: int, same_pairs: bool) -> np.ndarray:
    """The pooled view with the round as its own reference. So few updates call for caution."""
    count = len(pulls)
    scores = _standardised(pulls, count, classes, pooled=True, same_pairs=same_pairs, floor=0.1)
    return scores / (1 + (1 if classes >= MANY_CLASSES else 6) / count)


def _with_change_of_habit(
    scores: np.ndarray, changes: np.ndarray, toward_second: np.ndarray, known: int
) -> np.ndarray:
    """A pull counts for up to double where the client's own balance of the two classes moved with it."""
    usual = changes[:known][~np.isnan(changes[:known, 0])]
    if len(usual) < MIN_CHANGES:
        return scores
    spread = np.sort(np.abs(usual), axis=0)[len(usual) * 19 // 20] / 2  # under skew the tails are heavy
    moved = np.where(toward_second, changes, -changes) / (np.maximum(spread, middle(spread)) + SMALL)
    return np.fmax(scores, np.minimum((scores + moved) / 2**0.5, 2 * scores))


def _unrest(levels: np.ndarray, known: int) -> float:
    """How much more than the reference even the round's calmer updates stray, on most pairs."""
    before, now = (np.sort(part)[len(part) // 3] for part in (levels[:known], levels[known:]))
    return max(1.0, float(now / (before + SMALL)) / CALM)
