"""FoolsGold (Fung, Yoon and Beschastnikh, 2020)."""

from typing import Any

import numpy as np
from scipy.special import logit

from fedcouple.coupling.sketch import fold
from fedcouple.defence.options import Positive, checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import cosines
from fedcouple.errors import FedcoupleError

HISTORY_WIDTH = 1 << 14  # a larger output layer is sketched
ROUNDING = 1e-6  # cosines this close to 1 are 1, or rescaling would turn their rounding into weights


def foolsgold_weights(histories: np.ndarray, confidence: float) -> np.ndarray:
    similarity = cosines(histories @ histories.T)
    np.fill_diagonal(similarity, 0)
    closest = similarity.max(axis=1)
    pardon = np.minimum(closest[:, None] / np.maximum(closest, np.finfo(float).tiny), 1)
    novelty = 1 - (similarity * pardon).max(axis=1)
    if novelty.max() < ROUNDING:
        return np.zeros(len(histories))
    return np.clip(confidence * (logit(novelty / novelty.max()) + 0.5), 0, 1)


class FoolsGoldRule(Rule):
    """Takes weight from clients whose summed updates to the output layer point the same way.

    With c_ij the cosine between the sums of two of the round's clients, and v_i = max_j c_ij:
    a_i = 1 − max_j c_ij · min(1, v_i / v_j), scaled so that the largest is 1. The step is the mean
    of the updates with the weights κ (ln(a_i / (1 − a_i)) + ½), cut to [0, 1]. κ is `confidence`.
    """

    @checked
    def __init__(self, *, confidence: Positive = 1.0) -> None:
        self.confidence = confidence
        self._histories: dict[str, np.ndarray] = {}

    def aggregate(self, round_: Round) -> Aggregate:
        if round_.head is None:
            raise FedcoupleError("foolsgold needs an output layer; name its weight with output_layer.")
        clients, moved = round_.updates.clients, round_.updates.array(round_.head.weight)
        if moved.shape[1] > HISTORY_WIDTH:
            moved = fold(moved, HISTORY_WIDTH)
        for client, update in zip(clients, moved, strict=True):
            self._histories[client] = self._histories.get(client, 0) + update
        histories = np.array([self._histories[client] for client in clients], np.float64)
        return Aggregate(
            shares(foolsgold_weights(histories, self.confidence)),
            reason="its updates so far are too like another client's",
        )

    def state(self) -> dict[str, Any]:
        return {"histories": list(self._histories.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._histories = dict(state["histories"])
