"""Weighs updates by what they do to the loss on the server's own examples. It never accuses anybody."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fedcouple.defence.layout import Arrays
from fedcouple.defence.rules.base import shares
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.errors import FedcoupleError

Losses = Callable[[Any], Any]  # from a model to the loss of each example, or to one loss
Candidate = Callable[[np.ndarray], Arrays]  # from each update's coefficient to the model

TRIED = 24  # updates a round, with two calls each at most
# As shares of the loss. A client's harm is a fading sum of what leaving it out has gained.
MARGIN, DOUBTFUL_MARGIN, HELPFUL, DROPPING_HARM = 0.01, 0.001, 0.05, 0.12
FADING = 0.8
FACTOR = 0.125


class Validation:
    """Leaves updates out one by one, the most harmful first, for as long as the model gets better.

    So few examples are also improved on by chance, or by evening out the classes. A client therefore keeps
    some weight until leaving it out has paid round after round.
    """

    def __init__(self) -> None:
        self._harms: dict[str, float] = {}  # of the clients that have been tried, the latest last
        self.notices: list[str] = []

    def review(
        self,
        verdicts: list[Verdict],
        trusted: np.ndarray,
        weights: np.ndarray,
        losses: Callable[[np.ndarray], Any],
    ) -> list[Verdict]:
        """`losses` takes each update's share of the step."""
        self.notices = []
        verdicts, factors = list(verdicts), np.array([verdict.factor for verdict in verdicts], float)

        def loss_with(row: int, factor: float) -> float:
            kept = weights * np.where(np.arange(len(weights)) == row, factor, factors)
            return _mean(losses(shares(kept)))

        def gain(loss: float) -> float:
            return (now - loss) / (abs(now) + 1e-12)

        tried, now = self._to_try(verdicts, trusted), loss_with(0, factors[0])
        if not math.isfinite(now):
            self.notices = ["validate returned a loss that is not finite. Such a round goes without it."]
            return verdicts
        for row in [row for row in tried if factors[row] < 1]:
            if gain(loss := loss_with(row, 1)) > HELPFUL:
                verdicts[row], factors[row], now = _overruled(verdicts[row]), 1, loss
                tried.remove(row)

        alone = {row: loss_with(row, 0) for row in tried if factors[row] == 1}
        changed = False
        for row in sorted([row for row in tried if factors[row]], key=lambda row: alone.get(row, -math.inf)):
            client = verdicts[row].client
            harm = self._harms.pop(client, 0)
            margin = DOUBTFUL_MARGIN if harm or factors[row] < 1 else MARGIN
            loss = alone[row] if row in alone and not changed else loss_with(row, 0)
            if np.count_nonzero(factors) > 2 and gain(loss) > margin:
                self._harms[client] = FADING * harm + gain(loss)
                factor = 0 if harm > DROPPING_HARM else FACTOR / factors[row]
                verdicts[row] = verdicts[row].weighed(
                    min(factor, 1), "raises the loss on the server's examples"
                )
                factors[row], now, changed = 0, loss, True
            else:
                self._harms[client] = 0
        return verdicts

    def _to_try(self, verdicts: list[Verdict], trusted: np.ndarray) -> list[int]:
        """Those in doubt, then those that have waited longest."""
        places = {client: -1 if harm else place for place, (client, harm) in enumerate(self._harms.items())}
        rows = np.flatnonzero(~trusted).tolist()
        rows.sort(key=lambda row: (verdicts[row].factor, places.get(verdicts[row].client, -1)))
        return rows[:TRIED]

    def forget(self, client: str) -> None:
        self._harms.pop(client, None)

    def state(self) -> dict[str, Any]:
        return {"harms": list(self._harms.items())}

    def restore(self, state: dict[str, Any]) -> None:
        self._harms = dict(state["harms"])


def _overruled(verdict: Verdict) -> Verdict:
    reason = f"{verdict.reason}; but the model is better with it on the server's examples"
    return replace(verdict, outcome=Outcome.ACCEPTED, reason=reason, factor=1.0)


def _mean(losses: Any) -> float:
    try:
        values = np.asarray(losses, float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FedcoupleError(f"validate must return numbers, not {losses!r:.80}: {error}") from error
    if losses is None or not values.size:
        raise FedcoupleError(f"validate must return a loss, or one for each example, not {losses!r:.80}.")
    return float(values.mean()) if np.isfinite(values).all() else math.inf
