"""Label flips: an update draws two classes' rows together, and shifts their balance the same way."""

import math
from dataclasses import dataclass

import numpy as np

from fedcouple.coupling.pull import pair_contrast
from fedcouple.coupling.robust import MAD_TO_SIGMA, middle
from fedcouple.defence.evidence import TINY, Evidence
from fedcouple.defence.screening.calibration import OFFSETS, Calibration
from fedcouple.defence.screening.signals.pairs import Pairs
from fedcouple.defence.screening.signals.scores import FLIPS, Flip, Hypothesis, Scores

# Shift alone is a change of class balance, and pull alone a hard pair of classes. So a score is at most
# these multiples of each.
SUSPICION_PER_PULL, PROOF_PER_PULL, PROOF_PER_SHIFT = 8.0, 1.5, 4.0
TAUGHT, WIDELY_HELD = 0.04, 0.4  # the shares of all updates, and of the clients, that have raised a class
SPECIFIC_FROM = 6  # classes: with fewer, too few pairs are left to compare a flip's with
CHANCE = 3.0  # what an honest update reaches on some pair of ten classes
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


@dataclass(frozen=True)
class _View:
    """Standard scores by pair against one yardstick, and the difference in balance behind them by class."""

    shift: np.ndarray
    pull: np.ndarray
    balance: np.ndarray

    @property
    def strength(self) -> np.ndarray:
        return (np.abs(self.shift) + np.maximum(self.pull, 0)) / 2**0.5

    @property
    def shifts(self) -> np.ndarray:
        return np.concatenate([self.shift, -self.shift], axis=1)

    @property
    def proof(self) -> np.ndarray:
        return np.minimum(self.by_flip(PROOF_PER_PULL), PROOF_PER_SHIFT * np.maximum(self.shifts, 0))

    def by_flip(self, per_pull: float) -> np.ndarray:
        pulls = np.concatenate([self.pull, self.pull], axis=1)
        return np.minimum((self.shifts + pulls) / 2**0.5, per_pull * np.maximum(pulls, 0))


def _against_own_past(evidence: Evidence, pairs: Pairs, calibration: Calibration) -> _View:
    def standardised(name: str, changes: np.ndarray) -> np.ndarray:
        pooled = changes if pairs.whole else np.sqrt((changes**2).mean(axis=1, keepdims=True))
        return changes / (calibration.spread(name, pooled) * calibration.unrest)

    size = calibration.sizes("head norm", evidence.head_norms)
    rise = (evidence.rise - evidence.rise.mean(axis=1, keepdims=True)) / size
    response = evidence.response / size[:, None]
    if pairs.whole:
        # A change of balance moves every row along one direction, and that alone would read as pull.
        along = calibration.mean("balance response", np.einsum("kc,kcd->kd", rise, response), rounds=5)
        along = along / (calibration.mean("balance", np.vecdot(rise, rise), rounds=5) + TINY)
        response -= rise[:, :, None] * along
    pull = -pairs.of(pair_contrast(response))
    pull = pull - calibration.past("pull", pull if pairs.whole else pull.mean(axis=1, keepdims=True))

    balance = rise - calibration.past("rise", rise)
    shift = pairs.gap(balance)
    # Honest clients undo the model's own drift, whether a lurch, poison or their exclusion caused it.
    offsets = np.broadcast_to(evidence.model_offsets, rise.shape)
    repair = pairs.gap(calibration.past(OFFSETS, offsets) - offsets) / size
    unexplained = 1 - np.clip(repair / np.where(shift == 0, 1, shift), 0, 1)
    return _View(standardised("shift", shift) * unexplained, standardised("pull", pull), balance)


def _against_peers(evidence: Evidence, pairs: Pairs, calibration: Calibration) -> _View:
    """Spreads are those between clients, so this says little where they differ much."""
    logs = np.log(evidence.head_norms + TINY)[:, None]
    size = np.exp((logs + calibration.peers("head norm", logs)[0]) / 2)
    rise = (evidence.rise - evidence.rise.mean(axis=1, keepdims=True)) / size
    centre, spread = calibration.peers("peer rise", rise)
    balance = rise - centre
    shift = pairs.gap(balance) / np.hypot(*pairs.ends(spread))

    plain = pairs.of(evidence.pull) / size
    pull = plain - middle(plain.T)[:, None]  # what an update does to all pairs alike is no flip
    if pairs.whole:
        centre, spread = calibration.peers("peer pull", pull)
        # Where clients are all alike, one update strays further than their running means do.
        within = calibration.spread("peer pull", pull - calibration.past("peer pull", pull))
        pull = (pull - centre) / np.maximum(spread, 0.6 * within)
    else:
        pull /= MAD_TO_SIGMA * middle(np.abs(pull).ravel()) + TINY
    return _View(shift, np.where(plain > 0, pull, np.minimum(pull, 0)), balance)


def _shared(scores: np.ndarray) -> np.ndarray:
    """What four fifths of a round show, up to a point, is a fault of the model that they all correct."""
    return np.sort(scores, axis=0)[len(scores) // 5].clip(0, CHANCE)


def _raised(rise: np.ndarray) -> np.ndarray:
    """The classes that each update shows examples of. Weight decay raises an absent class in all alike."""
    decay = middle(rise).clip(min=0) if len(rise) > 2 else 0
    return np.asarray(rise - decay > 0.05 * np.abs(rise).max(axis=1, keepdims=True))


def score_flips(evidence: Evidence, calibration: Calibration, unlearning: np.ndarray) -> FlipScores:
    """`unlearning` is each update's score on all layers, which corroborates a flip."""
    pairs = Pairs(evidence)
    own, peers = _against_own_past(evidence, pairs, calibration), _against_peers(evidence, pairs, calibration)
    suspicion, proof, likeness = own.by_flip(SUSPICION_PER_PULL), own.proof, peers.proof
    shared = _shared(suspicion)
    suspicion, proof = suspicion - shared, proof - shared
    suspicion += CORROBORATION * np.clip(unlearning, 0, np.maximum(suspicion, 0))

    # Where honest updates often score high on some pair, the federation's own tail sets the scale.
    by_chance = CHANCE + max(math.log(pairs.listed / 10), 0)
    tail = calibration.mean("tail", suspicion.max(axis=1).clip(0, 8) ** 4, among=calibration.known) ** 0.25
    scale = max(float(tail) / (0.7 * by_chance + 0.7), 1)
    suspicion, proof = suspicion / scale, proof / scale

    # The first sites to hold a class take its examples from another class, and the others push back.
    raised = _raised(evidence.rise)
    taught = pairs.both(calibration.mean("raised", raised.astype("f"), math.inf) >= TAUGHT)
    widely_held = pairs.both(calibration.ever("holds", raised) > WIDELY_HELD)

    diffuse, changed = np.zeros(len(suspicion), bool), calibration.known
    if specific := pairs.listed >= SPECIFIC_FROM:
        excess = 2 * np.maximum(pairs.elsewhere(own.strength, flips=2) - by_chance, 0)
        diffuse = excess[:, 0] > own.strength.max(axis=1) / 4
        apart = (likeness - _shared(likeness)) / middle(calibration.unrest)
        apart = (apart - pairs.elsewhere(peers.strength, flips=1)).clip(0) * widely_held * calibration.ready
        # Differences between sites have far heavier tails than a site's own changes, the more so under skew.
        apart = np.minimum(apart, (1 + 1.6 * (calibration.agreement or 0)) * np.sqrt(apart))
        changed = changed & ((suspicion - excess).max(axis=1) >= apart.max(axis=1))
        # A site that is rich in a class which the model hardly knows takes from all others, not from one.
        sources, targets = pairs.directed(peers.balance)
        suspicion = np.maximum(suspicion - excess, apart)
        proof = np.maximum(proof - excess, apart * (-sources > EXCHANGED * targets))
    return FlipScores(
        FLIPS,
        suspicion * taught,
        proof * taught,
        likeness * taught,
        np.where(changed[:, None], own.balance, peers.balance),
        specific,
        diffuse,
        pairs,
        peers.shifts,
    )
