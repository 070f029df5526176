"""Evidence put on scales that compare across clients and rounds."""

import numpy as np

from fedcouple.defence.evidence import TINY, Evidence

Traits = dict[str, np.ndarray]  # each with one entry for each update along its first axis

SMALLEST_LAYER_SHARE = 1e-6


def traits_of(evidence: Evidence, earlier_sketches: np.ndarray) -> Traits:
    """`earlier_sketches` holds each client's last trusted sketch, or zeros."""
    # Dividing by an update's own size cancels client sizes, learning rates and boosting. Part of the
    # size is left in, relative to the round's, since a flip also makes an update large.
    own = evidence.head_norms + TINY
    typical = np.maximum(np.sort(own)[(len(own) - 1) // 3], own / 100)
    kept = 0.5 if evidence.classes < 5 else 0.25
    size = own ** (1 - kept) * typical**kept
    layers = evidence.layer_norms / (np.linalg.norm(evidence.layer_norms, axis=1, keepdims=True) + TINY)
    lengths = np.linalg.norm(evidence.sketch, axis=1) * np.linalg.norm(earlier_sketches, axis=1)
    return {
        "response": evidence.response / size[:, None, None],
        "rise": np.take_along_axis(evidence.rise, evidence.shortlist, axis=1) / size[:, None],
        "layers": np.log(np.maximum(layers, SMALLEST_LAYER_SHARE)),
        "growth": evidence.growth,
        "echo": np.vecdot(evidence.sketch, earlier_sketches) / np.where(lengths > 0, lengths, np.nan),
        "log_norm": np.log(evidence.norms + TINY),
    }
