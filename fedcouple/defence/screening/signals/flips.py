"""Label flips: an update draws two classes' rows together, and shifts their balance the same way."""

import math
from dataclasses import dataclass

import numpy as np

from fedcouple.coupling.robust import middle
from fedcouple.defence.evidence import Evidence
from fedcouple.defence.screening.calibration import Calibration
from fedcouple.defence.screening.signals.pairs import Pairs
from fedcouple.defence.screening.signals.scores import FLIPS, Flip, Hypothesis, Scores
from fedcouple.defence.screening.signals.yardsticks import View, against_own_past, against_peers

# Shift alone is a change of class balance, and pull alone a hard pair of classes. So a score is at most
# these multiples of each.
SUSPICION_PER_PULL, DEPARTURE_PER_PULL, PROOF_PER_PULL, PER_SHIFT = 8.0, 2.5, 1.5, 4.0
TAUGHT, WIDELY_HELD = 0.04, 0.4  # the shares of all updates, and of the clients, that have raised a class
SPECIFIC_FROM = 6  # classes: with fewer, too few pairs are left to compare a flip's with
CHANCE = 3.0  # what an honest update reaches on some pair of ten classes
PER_EXCESS = 3.0  # a departure from the peers counts at most this multiple of what it has over CHANCE
EXCHANGED = 1 / 3  # the part of its target's gain that a flip's source must lose
CORROBORATION = 0.4


@dataclass(frozen=True)
class FlipScores(Scores):
    """`direction` is the balance of each class, against the client's past or its peers: the likelier."""

    pairs: Pairs
    leaning: np.ndarray  # by flip: how much further than its peers an update shifts the balance that way

    @property
    def searched(self) -> int:
        return int(self.suspicion.shape[1])

    def hypothesis(self, row: int, column: int) -> Flip:
        return self.pairs.flip(row, column)

    def column(self, row: int, hypothesis: Hypothesis) -> int | None:
        return None if isinstance(hypothesis, str) else self.pairs.column(row, hypothesis)


def _shared(scores: np.ndarray) -> np.ndarray:
    """What four fifths of a round show, up to a point, is a fault of the model that they all correct."""
    return np.sort(scores, axis=0)[len(scores) // 5].clip(0, CHANCE)


def _raised(rise: np.ndarray) -> np.ndarray:
    """The classes that each update shows examples of. Weight decay raises an absent class in all alike."""
    decay = middle(rise).clip(min=0) if len(rise) > 2 else 0
    return np.asarray(rise - decay > 0.05 * np.abs(rise).max(axis=1, keepdims=True))


def _by_chance(pairs: Pairs) -> float:
    return CHANCE + max(math.log(pairs.listed / 10), 0)


def _scale(name: str, scores: np.ndarray, pairs: Pairs, calibration: Calibration) -> float:
    """Where honest updates often score high on some pair, the federation's own tail sets the scale."""
    tail = calibration.mean(name, scores.max(axis=1).clip(0, 8) ** 4, among=calibration.known) ** 0.25
    return max(float(tail) / (0.7 * _by_chance(pairs) + 0.7), 1)


def _excess(view: View, pairs: Pairs) -> np.ndarray:
    """What a change on unrelated pairs of classes takes from a flip's score."""
    return 2 * np.maximum(pairs.elsewhere(view.strength, flips=2) - _by_chance(pairs), 0)


def _departure(peers: View, formerly: View, pairs: Pairs, calibration: Calibration) -> np.ndarray:
    """By flip: how much further an update lies from its peers than its sender used to."""
    scores = peers.by_flip(DEPARTURE_PER_PULL, PER_SHIFT) - formerly.by_flip(DEPARTURE_PER_PULL).clip(0)
    scores *= calibration.known[:, None]
    scores = ((scores - _shared(scores)) / middle(calibration.unrest) - _excess(peers, pairs)).clip(0)
    scores /= _scale("departure tail", scores, pairs, calibration)
    # What honest updates reach by chance must not seat them in an attack's group.
    return np.minimum(scores, PER_EXCESS * (scores - CHANCE)).clip(0)


def score_flips(evidence: Evidence, calibration: Calibration, unlearning: np.ndarray) -> FlipScores:
    """`unlearning` is each update's score on all layers, which corroborates a flip."""
    pairs = Pairs(evidence)
    own = against_own_past(evidence, pairs, calibration)
    peers, formerly = against_peers(evidence, pairs, calibration)
    suspicion = own.by_flip(SUSPICION_PER_PULL)
    proof, likeness = (view.by_flip(PROOF_PER_PULL, PER_SHIFT) for view in (own, peers))
    shared = _shared(suspicion)
    suspicion, proof = suspicion - shared, proof - shared
    suspicion += CORROBORATION * np.clip(unlearning, 0, np.maximum(suspicion, 0))
    scale = _scale("tail", suspicion, pairs, calibration)
    suspicion, proof = suspicion / scale, proof / scale

    # The first sites to hold a class take its examples from another class, and the others push back.
    raised = _raised(evidence.rise)
    possible = pairs.both(calibration.mean("raised", raised.astype("f"), math.inf) >= TAUGHT)
    widely_held = pairs.both(calibration.ever("holds", raised) > WIDELY_HELD)
    # A site that is rich in a class raises it less as the model learns it, and that reads as a flip from it.
    shows_source, shows_target = pairs.directed(raised)
    possible = possible & (shows_target | ~shows_source)

    diffuse, changed = np.zeros(len(suspicion), bool), calibration.known
    if specific := pairs.listed >= SPECIFIC_FROM:
        excess = _excess(own, pairs)
        diffuse = excess[:, 0] > own.strength.max(axis=1) / 4
        compared = widely_held * calibration.ready
        apart = (likeness - _shared(likeness)) / middle(calibration.unrest)
        apart = (apart - pairs.elsewhere(peers.strength, flips=1)).clip(0) * compared
        # Differences between sites have far heavier tails than a site's own changes, the more so under skew.
        apart = np.minimum(apart, (1 + 1.6 * (calibration.agreement or 0)) * np.sqrt(apart))
        unlike = apart
        # Clients that are alike and come seldom stray further from their own past than from each other.
        if formerly and calibration.ready and middle(peers.spread) < middle(own.spread):
            unlike = np.maximum(apart, _departure(peers, formerly, pairs, calibration) * compared)
        suspicion = (suspicion - excess) * possible
        changed = changed & (suspicion.max(axis=1) >= unlike.max(axis=1))
        # A site that is rich in a class which the model hardly knows takes from all others, not from one.
        sources, targets = pairs.directed(peers.balance)
        exchanged = -sources > EXCHANGED * targets
        suspicion = np.maximum(suspicion, unlike)
        proof, likeness = np.maximum(proof - excess, apart * exchanged), likeness * exchanged
    return FlipScores(
        FLIPS,
        suspicion * possible,
        proof * possible,
        likeness * possible,
        np.where(changed[:, None], own.balance, peers.balance),
        specific,
        diffuse,
        pairs,
        peers.shifts,
    )
