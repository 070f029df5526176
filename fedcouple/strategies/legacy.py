"""CouplingFilter for apps on `flwr.server.strategy` and NumPyClient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)
from flwr.server import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, FedAvgAndroid, Strategy

from fedcouple.defence.layout import Arrays
from fedcouple.strategies.base import DefendedStrategy
from fedcouple.strategies.codec import NUMPY_FORMAT, encode, own_arrays
from fedcouple.strategies.combinations import layers, pass_on, refuse_private_aggregator, replaced
from fedcouple.strategies.coordinated import Coordinated
from fedcouple.strategies.coordinator import (
    DIFFERENT_MODELS,
    Coordinator,
    Passed,
)
from fedcouple.strategies.hooks import bypass_in_replay, surround
from fedcouple.strategies.hosting import client_name
from fedcouple.strategies.intake import Submission, printable
from fedcouple.strategies.legacy_clients import EligibleClients
from fedcouple.strategies.metrics import ABSURD_METRIC, averages, bounded_figures, call_as_sent, round_metrics
from fedcouple.strategies.options import CommonOptions, take, take_screen

Metrics = dict[str, Scalar]
MetricsAggregator = Callable[[list[tuple[int, Metrics]]], Metrics]


def _as_list(model: Arrays) -> list[Any]:
    return list(model.values())


class CouplingFilter(Coordinated, FedAvg):
    """Drops poisoned updates and bans the clients that keep sending them. It needs no argument.

    It takes the keyword arguments of the legacy FedAvg, and those that `fedcouple.strategies.CouplingFilter`
    adds. Arrays have no names here, so `output_layer` is the position of the weight, and `validate` is given
    a list of NumPy arrays.

    aggregator: any strategy of `flwr.server.strategy`, or the app's own. Or one of fedcouple's, such as
        `Krum(...)` or `DPFedAvg(...)`, whose rule and noise then apply.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _surround_hooks(cls)

    def __init__(self, *, aggregator: Strategy | DefendedStrategy | None = None, **options: Any) -> None:
        screen, common = take_screen(options, _as_list), take(CommonOptions, options)
        self.aggregator, rule, privacy = aggregator, None, None
        self._wrapped: Strategy | None = None
        self._core: Any = self  # the strategy with FedAvg's options
        if isinstance(aggregator, DefendedStrategy) and aggregator.is_only_stages():
            rule, privacy = aggregator.coordinator.pipeline.rule, aggregator.coordinator.pipeline.privacy
        elif isinstance(aggregator, Strategy):
            refuse_private_aggregator(wrapped := layers(aggregator, Strategy))
            self._wrapped, self._core = aggregator, wrapped[-1]
            pass_on(options, self._core)
        elif aggregator is not None:
            raise TypeError(
                f"aggregator must be a flwr.server.strategy.Strategy, not {aggregator!r:.80}. "
                "For the Message API, use fedcouple.strategies.CouplingFilter."
            )
        if privacy:
            options.setdefault("fraction_evaluate", 0.0)  # clients' metrics carry no noise
        super().__init__(**({} if self._wrapped else options))
        self.coordinator = Coordinator(type(self).__name__, rule, screen, privacy, **common)

    def __repr__(self) -> str:
        return f"CouplingFilter(aggregator={self.aggregator!r})" if self.aggregator else "CouplingFilter()"

    @property
    def _inner(self) -> Any:
        """The strategy that does all but the screening."""
        return self._wrapped or super()

    def _arrays(self, parameters: Parameters) -> Arrays:
        android = isinstance(self._core, FedAvgAndroid)
        read = self._core.parameters_to_ndarrays if android else parameters_to_ndarrays
        with own_arrays():
            return {str(position): array for position, array in enumerate(read(parameters))}

    def _parameters(self, arrays: Arrays) -> Parameters:
        if isinstance(self._core, FedAvgAndroid):
            return self._core.ndarrays_to_parameters(list(arrays.values()))
        return Parameters([encode(array) for array in arrays.values()], NUMPY_FORMAT)

    def _encoded(self, parameters: Parameters) -> Mapping[str, bytes]:
        tensors = parameters.tensors
        if isinstance(self._core, FedAvgAndroid):  # it sends float32 values without a header
            tensors = [encode(np.frombuffer(t, np.float32)) if len(t) % 4 == 0 else b"" for t in tensors]
        return {str(position): data for position, data in enumerate(tensors)}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        parameters = self._inner.initialize_parameters(client_manager)
        resumed = self.coordinator.model_to_resume(lambda: self._arrays(parameters) if parameters else {})
        if not resumed:
            return parameters
        parameters = self._parameters(resumed)
        # Flower's server optimisers step from a copy of their own.
        if getattr(self._core, "current_weights", None) is not None:
            self._core.current_weights = list(resumed.values())
        if getattr(self._core, "initial_parameters", None) is not None:
            self._core.initial_parameters = parameters
        return parameters

    def _clients(self, number: int, manager: ClientManager, minimum: int, *, training: bool) -> ClientManager:
        """The app's own manager, or a view of it where bans, a sampler or a seed have a say."""
        coordinator = self.coordinator
        seeded = coordinator.pipeline.seed is not None and type(manager) is SimpleClientManager
        draws = (training and coordinator.sampler) or (seeded and not self._wrapped)
        draw = partial(coordinator.draw, number, training=training) if draws else None
        clients = (
            EligibleClients(manager, coordinator.banned, draw) if draw or coordinator.banned else manager
        )
        needed = max(self.min_available_clients, minimum)
        if not self._wrapped and clients.num_available() < needed:
            clients.wait_for(needed, EligibleClients.PATIENCE)  # FedAvg alone counts its seats too early
        return clients

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        clients = self._clients(server_round, client_manager, self.min_fit_clients, training=True)
        return self._inner.configure_fit(server_round, parameters, clients)

    def _open_round(
        self,
        instructions: list[Any],
        server_round: int,
        parameters: Parameters,
        client_manager: ClientManager,
        *_: Any,
        **__: Any,
    ) -> list[Any]:
        coordinator = self.coordinator
        instructions = [pair for pair in instructions if client_name(pair[0].cid) not in coordinator.banned]
        connected = [client_name(cid) for cid in list(client_manager.all())]
        coordinator.note_unnamed(
            cid for cid in map(str, list(client_manager.all())) if client_name(cid) == cid
        )
        sent = [instruction.parameters for _, instruction in instructions] or [parameters]
        if any(other is not sent[0] and other.tensors != sent[0].tensors for other in sent):
            coordinator.notice(DIFFERENT_MODELS)
        coordinator.open_round(
            self._arrays(sent[0]), [client_name(proxy.cid) for proxy, _ in instructions], connected
        )
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Metrics]:
        submissions = [
            Submission(
                client_name(proxy.cid), (proxy, r), r.num_examples, r.metrics, self._encoded(r.parameters)
            )
            for proxy, r in results
        ]
        if failures and not self.accept_failures:
            for submission in submissions:
                submission.refuse("another client failed, and accept_failures is off")
        # A failure that is a bare exception names no client; its seat is reported as "no reply".
        submissions += [
            Submission(client_name(failure[0].cid), problem=f"error: {printable(failure[1].status.message)}")
            for failure in failures
            if isinstance(failure, tuple)
        ]
        figures: Metrics = {}

        def aggregate(passed: list[Passed]) -> Arrays | None:
            bounded = []
            for reply in passed:
                proxy, sent = reply.submission.source
                examples = int(reply.weight) if reply.weight.is_integer() else reply.weight
                bounded.append(
                    (proxy, replace(sent, parameters=self._parameters(reply.arrays), num_examples=examples))
                )
            with self._metrics_as_sent("fit", [reply.submission for reply in passed]):
                parameters, metrics = self._inner.aggregate_fit(server_round, bounded, failures)
            figures.update(metrics)
            return self._arrays(parameters) if parameters else None

        arrays, result, used = self.coordinator.close_round(
            server_round, submissions, aggregate if self._wrapped else None
        )
        if used and not self.coordinator.pipeline.privacy:
            if self.fit_metrics_aggregation_fn:
                figures.update(_summarise(self.fit_metrics_aggregation_fn, used))
            figures.update(bounded_figures(used, figures))
        return (self._parameters(arrays) if arrays else None), figures | round_metrics(result)

    def _metrics_as_sent(self, kind: str, submissions: Sequence[Submission]) -> Any:
        """A context in which the app's metrics function gets the replies with their own claims."""
        name = f"{kind}_metrics_aggregation_fn"
        own = getattr(self._core, name, None)
        originals = {id(submission.source[1].metrics): submission for submission in submissions}

        def as_sent(reports: list[tuple[int, Metrics]]) -> Metrics:
            if all(id(metrics) in originals for _, metrics in reports):
                return _summarise(own, [originals[id(metrics)] for _, metrics in reports])  # type: ignore[arg-type]
            return own(reports)  # type: ignore[misc]

        return replaced(self._core, {name: as_sent} if own else {})

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        outcome = self._inner.evaluate(server_round, parameters)
        self.coordinator.add_scores(outcome and outcome[1], final=True)
        return outcome

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if not self.fraction_evaluate:
            return []
        clients = self._clients(server_round, client_manager, self.min_evaluate_clients, training=False)
        return self._inner.configure_evaluate(server_round, parameters, clients)

    def _open_evaluation(
        self,
        instructions: list[Any],
        server_round: int,
        parameters: Parameters,
        client_manager: ClientManager,
        *_: Any,
        **__: Any,
    ) -> list[Any]:
        instructions = [
            pair for pair in instructions if client_name(pair[0].cid) not in self.coordinator.banned
        ]
        self.coordinator.open_evaluation([client_name(proxy.cid) for proxy, _ in instructions])
        self.coordinator.adopt(partial(self._arrays, parameters))
        if not instructions:  # Flower then skips `aggregate_evaluate`
            self.coordinator.record()
        return instructions

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        admitted = self.coordinator.admit_evaluations(
            Submission(client_name(proxy.cid), (proxy, r), r.num_examples, {**r.metrics, "loss": r.loss})
            for proxy, r in results
        )
        loss, metrics = None, {}
        if admitted or not results:
            # The others' mean in place of a loss that is not finite keeps that mean, and the site's metrics.
            usual = averages([{"loss": s.metrics["loss"]} for s in admitted], [s.claim for s in admitted])
            replies = [
                (proxy, reply if abs(reply.loss) < ABSURD_METRIC else replace(reply, loss=usual["loss"]))
                for proxy, reply in (submission.source for submission in admitted)
            ]
            with self._metrics_as_sent("evaluate", admitted):
                loss, metrics = self._inner.aggregate_evaluate(server_round, replies, failures)
            metrics = {**metrics, **bounded_figures(admitted, {*metrics, "loss"})}
        self.coordinator.add_scores(metrics)
        self.coordinator.record()
        return loss, metrics


def _summarise(function: MetricsAggregator, submissions: Sequence[Submission]) -> Metrics:
    def call(some: Sequence[Submission]) -> Metrics:
        return function([(reply.num_examples, reply.metrics) for _, reply in (s.source for s in some)])

    return call_as_sent(call, submissions)


def _surround_hooks(kind: type[CouplingFilter]) -> None:
    surround(
        kind,
        "configure_fit",
        kind._open_round,
        lambda self: self.coordinator.begin_round(evaluates=bool(self.fraction_evaluate)),
    )
    surround(kind, "configure_evaluate", kind._open_evaluation)
    bypass_in_replay(kind, "evaluate", lambda _: None)


_surround_hooks(CouplingFilter)
