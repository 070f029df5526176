"""The parts of the evidence that are compared across clients and rounds."""

import numpy as np

from fedcouple.defence.evidence import TINY, Evidence
from fedcouple.defence.screening.habits import Habit, compared_rise

Traits = dict[str, np.ndarray]  # each with one entry for each update along its first axis

SMALLEST_LAYER_SHARE = 1e-6


def is_plenary(evidence: Evidence) -> bool:
    """Whether a round holds so much of the federation that it can serve as a reference itself.

    Such a reference is never out of date, which matters while the model is young and moves fast.
    """
    return len(evidence.clients) >= max(4, evidence.population / 2)


def traits_of(evidence: Evidence, earlier: Habit) -> Traits:
    first, second = np.triu_indices(evidence.shortlist.shape[1], k=1)
    layers = evidence.layer_norms / (np.linalg.norm(evidence.layer_norms, axis=1, keepdims=True) + TINY)
    lengths = np.linalg.norm(evidence.sketch, axis=1) * np.linalg.norm(earlier.sketch, axis=1)
    return {
        "pull": evidence.pull[:, first, second],
        "response": evidence.response,
        "rise": np.take_along_axis(evidence.rise, evidence.shortlist, axis=1),
        "shift": compared_rise(evidence) - earlier.rise,
        "head_norm": evidence.head_norms,
        "layers": np.log(np.maximum(layers, SMALLEST_LAYER_SHARE)),
        "growth": evidence.growth,
        "echo": np.vecdot(evidence.sketch, earlier.sketch) / np.where(lengths > 0, lengths, np.nan),
        "log_norm": np.log(evidence.norms + TINY),
    }
