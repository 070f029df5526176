"""One round of defence: clip and noise, check for coupling, screen, aggregate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fedcouple.defence.evidence import Evidence, Observer
from fedcouple.defence.head import AmbiguousOutputLayerError, Head, find_head
from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.privacy import Guarantee, NoisedUpdates, Privacy
from fedcouple.defence.rules.base import Aggregate, Mean, Round, Rule, shares
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.updates import Updates, low_median
from fedcouple.defence.verdicts import Outcome, Verdict, factors_of
from fedcouple.defence.watch import Coupling, CouplingWatch
from fedcouple.defence.weights import WeightBound
from fedcouple.seeds import stream


@dataclass(frozen=True)
class RoundResult:
    """What the defence made of a round. Coupling and evidence are None where privacy withholds them."""

    number: int
    verdicts: list[Verdict] = field(default_factory=list)
    coupling: Coupling | None = None
    evidence: Evidence | None = None
    privacy: Guarantee | None = None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Screened:
    """A round before it is aggregated. Arrays have one entry for each update."""

    result: RoundResult  # its verdicts have no weight yet
    weights: np.ndarray  # the bounded numbers of examples; 0 keeps an update out
    shrinks: np.ndarray  # the factors that bring the norms within the bound
    capped: np.ndarray  # whether the claimed number of examples was cut

    def settle(self, coefficients: np.ndarray, rule_reason: str = "") -> RoundResult:
        """The account of the round, given each update's coefficient in the step."""
        verdicts = []
        for verdict, share, capped in zip(self.result.verdicts, coefficients, self.capped, strict=True):
            outcome, reason = verdict.outcome, verdict.reason
            if not outcome.kept_out and share == 0:
                outcome, reason = Outcome.DROPPED, rule_reason
            elif outcome is Outcome.ACCEPTED and capped:
                outcome = Outcome.DOWN_WEIGHTED
                reason = reason or "claims far more examples than the median client"
            verdicts.append(replace(verdict, outcome=outcome, reason=reason, weight=float(share)))
        return replace(self.result, verdicts=verdicts)


class Pipeline:
    """The stages of a round, and what they remember from one round to the next."""

    def __init__(
        self,
        rule: Rule,
        *,
        screen: Screen | None = None,
        privacy: Privacy | None = None,
        output_layer: str | None = None,
        seed: int | None = None,
    ) -> None:
        self.rule, self.screen, self.privacy = rule, screen, privacy
        self.output_layer, self.seed = output_layer, seed
        self.watch, self.weight_bound = CouplingWatch(), WeightBound()
        self._secret = int(stream(seed, "projection").integers(2**63))
        self._fitted: tuple[Layout, Head | None] | None = None
        self._selects = screen is not None or not isinstance(rule, Mean)
        self._on_aggregate = privacy is not None and privacy.noise_on == "aggregate"
        if privacy and self._on_aggregate and self._selects:
            privacy.void("updates are chosen by their content before the noise is added to their aggregate")

    def fit(self, layout: Layout) -> str:
        """Prepare for a model of this layout. Returns why it has no output layer, if it has none."""
        try:
            head, lack = find_head(layout, self.output_layer), "Found no output layer."
        except AmbiguousOutputLayerError as error:
            if self.output_layer:
                raise
            head, lack = None, str(error)
        self._fitted, self.observer = (layout, head), Observer(layout, head, self._secret)
        return "" if head else lack

    def run(
        self,
        number: int,
        updates: Updates,
        claims: Sequence[float],
        *,
        seats: int,
        population: int,
        comparable: bool = True,
    ) -> tuple[dict[str, np.ndarray] | None, RoundResult]:
        """The next model, or None to keep the present one, and the account of the round."""
        privacy, rng = self.privacy, stream(self.seed, "defence", number)
        if not len(updates):
            return None, RoundResult(number, privacy=privacy.guarantee() if privacy else None)
        seen: Updates | NoisedUpdates = updates
        if privacy:
            privacy.charge(seeded=self.seed is not None)
            if not self._on_aggregate:
                seen = NoisedUpdates(updates, privacy.clips(updates), privacy.deviation, rng)
                if not isinstance(self.rule, Mean) or (self.screen and self.screen.validate):
                    seen = updates = seen.whole()
        screened = self.examine(number, seen, claims, population=population, comparable=comparable)

        shrinks = screened.shrinks
        bounds = shrinks * privacy.clips(updates) if privacy and self._on_aggregate else shrinks
        given = updates.scaled(bounds) if self.rule.makes_step else updates
        aggregate = self._aggregate(number, given, screened.weights, rng)
        coefficients = aggregate.coefficients * shrinks
        step = aggregate.step
        if privacy and self._on_aggregate:
            used = int(np.count_nonzero(coefficients))
            # Divided by the seats, not the replies, so that drop-outs cannot enlarge one client's part.
            divisor = max(used if self._selects else seats, 1)
            coefficients = coefficients * used / divisor
            if step is None:
                step = updates.combine(coefficients * privacy.clips(updates))
            privacy.add_noise(step, divisor, rng)
        elif step is None:
            step = seen.combine(coefficients)

        model = self._next_model(updates, step, coefficients != 0) if coefficients.any() else None
        result = screened.settle(coefficients, aggregate.reason)
        if aggregate.notice:
            result = replace(result, notices=(*result.notices, aggregate.notice))
        return model, result

    def examine(
        self,
        number: int,
        updates: Updates | NoisedUpdates,
        claims: Sequence[float],
        *,
        population: int,
        comparable: bool = True,
    ) -> Screened:
        """The stages before aggregation. Models that share no starting point are not `comparable`."""
        clients, privacy, screen = updates.clients, self.privacy, self.screen
        if privacy:
            # The true sizes and norms are private, and a bound on influence needs equal weights.
            weights, norms = np.ones(len(clients)), np.full(len(clients), privacy.clipping_norm)
            capped = np.zeros(len(clients), bool)
        else:
            assert isinstance(updates, Updates)
            weights, norms = self.weight_bound.bound(clients, claims, updates.norms), updates.norms
            if screen:
                believed = [screen.watch_only or client in screen.trusted for client in clients]
                weights = np.where(believed, claims, weights)
            capped = weights < claims

        evidence = coupling = None
        if comparable and (self._selects or not self._on_aggregate):
            evidence = self.observer.observe(updates, norms, population)
            coupling = self.watch.check(evidence)
        verdicts, shrinks, notices = [Verdict(client) for client in clients], np.ones(len(clients)), []
        if screen and evidence:
            judged = screen.judge(number, evidence, weights, partial(self._candidate, updates))
            verdicts, shrinks, notices = judged.verdicts, judged.shrinks, judged.notices
            weights = weights * factors_of(verdicts)
            self.weight_bound.doubt(verdict.client for verdict in verdicts if verdict.outcome.kept_out)
        guarantee = privacy.guarantee() if privacy else None
        result = RoundResult(number, verdicts, coupling, evidence, guarantee, tuple(notices))
        return Screened(result, weights, shrinks, capped)

    def _candidate(self, updates: Updates | NoisedUpdates, coefficients: np.ndarray) -> Arrays:
        assert isinstance(updates, Updates)
        if self.privacy and self._on_aggregate:
            coefficients = coefficients * self.privacy.clips(updates)
        return self._next_model(updates, updates.combine(coefficients), np.ones(len(updates), bool))

    def _aggregate(
        self, number: int, updates: Updates, weights: np.ndarray, rng: np.random.Generator
    ) -> Aggregate:
        kept = weights > 0
        if isinstance(self.rule, Mean) or not kept.any():  # a mean can spare the copy of the kept updates
            return Aggregate(shares(weights))
        aggregate = self.rule.aggregate(
            Round(number, updates.subset(kept), weights[kept], self.observer.head, rng)
        )
        coefficients = np.zeros(len(updates))
        coefficients[kept] = aggregate.coefficients
        return replace(aggregate, coefficients=coefficients)

    def _next_model(self, updates: Updates, step: np.ndarray, used: np.ndarray) -> dict[str, np.ndarray]:
        layout, base = updates.layout, updates.base
        model = {}
        for name, dtype in layout.dtypes.items():
            if name in layout.spans:
                values = step[layout.spans[name]]
                values += base[name]
                if name in layout.variances:
                    # Noise could leave a variance at or near 0, and BatchNorm divides by it.
                    np.maximum(values, base[name] / 2 if self.privacy else 0, out=values)
                if dtype != values.dtype:
                    values = values.clip(np.finfo(dtype).min, np.finfo(dtype).max)
            elif self.privacy:
                values = base[name]  # a counter would give away a client's size, and cannot be noised
            else:
                reported = [model[name] for model, use in zip(updates.models, used, strict=True) if use]
                values = low_median(reported)
            model[name] = values.astype(dtype, copy=False).reshape(layout.shapes[name])
        return model

    def _stages(self) -> dict[str, Any]:
        stages = {
            "watch": self.watch,
            "weights": self.weight_bound,
            "screen": self.screen,
            "privacy": self.privacy,
            type(self.rule).__name__: self.rule,
        }
        return {name: stage for name, stage in stages.items() if stage}

    def state(self) -> dict[str, Any]:
        return {"secret": self._secret} | {name: stage.state() for name, stage in self._stages().items()}

    def restore(self, state: dict[str, Any], recorded: Iterable[tuple[int, Evidence]] = ()) -> None:
        """Continue from the state of a pipeline, which may have had other stages.

        `recorded` is the evidence so far. It calibrates a filter that did not judge those rounds itself.
        """
        self._secret = state.get("secret", self._secret)
        if self._fitted:
            self.observer = Observer(*self._fitted, self._secret)
        for name, stage in self._stages().items():
            if name in state:
                stage.restore(state[name])
        if self.screen and "background" not in state.get("screen", {}):
            self.screen.catch_up(recorded)
        if self.privacy and "privacy" not in state:
            self.privacy.void("earlier rounds of this model were trained without noise")
