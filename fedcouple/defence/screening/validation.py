"""Reviews the verdicts by the loss on the server's own examples. It never accuses anybody."""

from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from fedcouple.defence.layout import Arrays
from fedcouple.defence.rules.base import shares
from fedcouple.defence.screening.reweighting import LEAST, MEMORY, MOST, Record, Trial, reweigh
from fedcouple.defence.verdicts import Outcome, Verdict, factors_of
from fedcouple.errors import FedcoupleError

Losses = Callable[[Any], Any]  # from a model to the loss of each example, or to one loss
Candidate = Callable[[np.ndarray], Arrays]  # from each update's coefficient to the model

TRIED = 24  # updates a round, with two calls each at most
POWER = 1.5  # on each loss, since poison ruins a few examples and spares the rest
# The share of the loss that an update must gain to overrule the doubt about it. Under skew any update often
# gains a twentieth, and a backdoor costs nothing on these examples.
HELPFUL = 0.25
NOTED = 0.8  # a smaller factor is reported

NOT_FINITE = "validate returned a loss that is not finite. Such a round goes without it."
NOT_REPEATABLE = (
    "validate gave one model different losses in two calls, so only their mean is used. It finds more if it "
    "scores the same examples in the same order, with the model in evaluation mode."
)


class Validation:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}  # the client that was tried longest ago first
        self._alert = 0.0  # 1 when an update last looked like poison, and fading since
        self._repeatable: bool | None = None
        self.notices: list[str] = []

    def review(
        self,
        verdicts: list[Verdict],
        trusted: np.ndarray,
        weights: np.ndarray,
        validate: Callable[[np.ndarray], Any],
    ) -> list[Verdict]:
        """`validate` takes each update's share of the step."""
        verdicts, factors = list(verdicts), factors_of(verdicts)
        plain = _checked(validate(shares(weights * factors)))
        if not np.isfinite(plain).all():
            self.notices = [NOT_FINITE]
            return verdicts
        if self._repeatable is None:
            again = _checked(validate(shares(weights * factors)))
            self._repeatable = again.shape == plain.shape and np.allclose(again, plain, rtol=1e-3, atol=1e-5)
        self.notices = [] if self._repeatable else [NOT_REPEATABLE]
        plain = plain if self._repeatable else plain.mean(keepdims=True)
        floor, ceiling = 2 * min(plain.min(), 0), 1e6 * (np.abs(plain).max() + 1)

        def losses(factors: np.ndarray) -> np.ndarray:
            values = np.nan_to_num(_checked(validate(shares(weights * factors))), nan=ceiling)
            values = values.clip(floor, ceiling)
            return values if len(values) == len(plain) else np.full(len(plain), values.mean())

        tried = self._to_try(verdicts, trusted)
        for row in [row for row in tried if factors[row] < 1]:
            restored = losses(np.where(np.arange(len(factors)) == row, 1, factors))
            verdicts[row] = self._appeal(verdicts[row], (plain - restored).mean(), abs(plain.mean()))
            if verdicts[row].factor == 1:
                factors[row], plain = 1, restored

        tried, free = [row for row in tried if factors[row]], ~trusted & (factors > 0)
        if not tried or np.count_nonzero(factors) < 2:
            return verdicts
        trial = Trial(
            [self._records.get(verdict.client, Record()) for verdict in verdicts],
            tried,
            shares(weights * factors),
            least=np.where(free, LEAST, 1),
            most=np.where(free & (factors == 1), MOST, 1),  # nobody in doubt gains weight
            costs=lambda changes: (losses(factors * changes) - floor) ** POWER,
            plain=(plain - floor) ** POWER,
        )
        changes, self._alert = reweigh(trial, self._alert)
        return list(map(_reweighed, verdicts, changes.tolist(), strict=True))

    def _to_try(self, verdicts: list[Verdict], trusted: np.ndarray) -> list[int]:
        """Those in doubt, then those that have done harm, then those that have waited longest."""
        places = {c: -1 if r.log_weight < -1 else at for at, (c, r) in enumerate(self._records.items())}
        rows = np.flatnonzero(~trusted).tolist()
        rows.sort(key=lambda row: (verdicts[row].factor, places.get(verdicts[row].client, -1)))
        for client in (verdicts[row].client for row in rows[:TRIED]):
            self._records[client] = self._records.pop(client, Record())
        return rows[:TRIED]

    def _appeal(self, verdict: Verdict, gain: float, loss: float) -> Verdict:
        """`gain` is what the update's full weight takes off the loss."""
        record = self._records[verdict.client]
        record.help += (1 - MEMORY) * float(gain - record.help)
        reason = f"{verdict.reason}; but the model is better with it on the server's examples"
        if gain > HELPFUL * loss:
            return replace(verdict, outcome=Outcome.ACCEPTED, reason=reason, factor=1.0)
        if verdict.outcome is Outcome.BANNED and verdict.score is not None and record.help > 0:
            return replace(verdict, outcome=Outcome.DROPPED, reason=f"{reason}, so it is not banned")
        return verdict

    def forget(self, client: str) -> None:
        self._records.pop(client, None)

    def state(self) -> dict[str, Any]:
        records = [[client, *astuple(record)] for client, record in self._records.items()]
        return {"records": records, "alert": self._alert, "repeatable": self._repeatable}

    def restore(self, state: dict[str, Any]) -> None:
        self._records = {client: Record(*numbers) for client, *numbers in state["records"]}
        self._alert, self._repeatable = state["alert"], state["repeatable"]


def _reweighed(verdict: Verdict, change: float) -> Verdict:
    if change < NOTED:
        return verdict.weighed(change, "the model is better on the server's examples with less of it")
    return replace(verdict, factor=verdict.factor * change)


def _checked(losses: Any) -> np.ndarray:
    try:
        values = np.asarray(losses, float).ravel()
    except (TypeError, ValueError, RuntimeError) as error:
        raise FedcoupleError(f"validate must return numbers, not {losses!r:.80}: {error}") from error
    if losses is None or not values.size:
        raise FedcoupleError(f"validate must return a loss, or one for each example, not {losses!r:.80}.")
    return values
