"""CouplingFilter for apps on `flwr.server.strategy` and NumPyClient."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from fedcouple.defence.pipeline import Pipeline
from fedcouple.defence.rules.base import Mean
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.weights import WeightBound
from fedcouple.strategies.codec import NUMPY_FORMAT, encode
from fedcouple.strategies.intake import Submission, admit, printable
from fedcouple.strategies.metrics import agreed, round_metrics
from fedcouple.strategies.recording import Recording
from fedcouple.strategies.referee import Referee, Refereed
from fedcouple.strategies.sampling import CONNECT_TIMEOUT, Sampler, uniform

logger = logging.getLogger("flwr")

Metrics = dict[str, Scalar]


class CouplingFilter(Refereed, FedAvg):
    """Drops poisoned updates and bans the clients that keep sending them. It needs no argument.

    It takes the keyword arguments of the legacy FedAvg, and those of `fedcouple.strategies.CouplingFilter`
    but `aggregator`. Arrays have no names here, so `output_layer` is the position of the weight.
    """

    def __init__(
        self,
        *,
        cap_participation: bool = True,
        output_layer: int | str | None = None,
        class_names: Sequence[str] | None = None,
        run_folder: Path | str | None = None,
        sampler: Sampler | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        class_names = None if class_names is None else [str(name) for name in class_names]
        self._screen = Screen(cap_participation=cap_participation, class_names=class_names)
        layer = None if output_layer is None else str(output_layer)
        self.referee = Referee(Pipeline(Mean(), screen=self._screen, output_layer=layer, seed=seed), sampler)
        self._central_metrics: Metrics = {}
        self._recording = None
        if run_folder is not None:
            self._recording = Recording(run_folder, self.referee, type(self).__name__, class_names)

    def __repr__(self) -> str:
        return f"CouplingFilter(accept_failures={self.accept_failures})"

    def lift_ban(self, client: str | int) -> None:
        """Let a client take part again with a clean record."""
        self._screen.lift_ban(str(client))

    def finish(self) -> None:
        """Mark the run folder as completed. This API never tells a strategy which round is the last."""
        if self._recording:
            self._recording.complete()

    def _connected(self, manager: ClientManager, minimum: int) -> dict[str, ClientProxy]:
        """Nobody waits for the banned to come back."""
        needed = max(self.min_available_clients, minimum) - len(self.referee.banned)
        if manager.num_available() < needed:
            manager.wait_for(needed, int(CONNECT_TIMEOUT))
        return {str(cid): proxy for cid, proxy in list(manager.all().items())}

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        proxies = self._connected(client_manager, self.min_fit_clients)
        model = {str(position): array for position, array in enumerate(parameters_to_ndarrays(parameters))}
        seated = self.referee.open_round(server_round, model, proxies, self.num_fit_clients(len(proxies))[0])
        config = self.on_fit_config_fn(server_round) if self.on_fit_config_fn else {}
        return [(proxies[client], FitIns(parameters, config)) for client in seated]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Metrics]:
        spoilt = "another client failed, and accept_failures is off" if failures else ""
        submissions = [
            Submission(
                str(proxy.cid),
                {str(position): data for position, data in enumerate(reply.parameters.tensors)},
                claim=reply.num_examples,
                problem="" if self.accept_failures else spoilt,
                source=reply,
            )
            for proxy, reply in results
        ]
        # A failure that is a bare exception names no client; its seat is reported as "no reply".
        submissions += [
            Submission(str(failure[0].cid), problem=f"error: {printable(failure[1].status.message)}")
            for failure in failures
            if isinstance(failure, tuple)
        ]
        model, result, used = self.referee.close_round(server_round, submissions)
        metrics: Metrics = {}
        if self.fit_metrics_aggregation_fn and (replies := _comparable(used)):
            metrics = self.fit_metrics_aggregation_fn([(r.num_examples, r.metrics) for _, r in replies])
        if self._recording:
            self._recording.hold_round()
        parameters = Parameters([encode(a) for a in model.values()], NUMPY_FORMAT) if model else None
        return parameters, {**metrics, **round_metrics(result)}

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        outcome = super().evaluate(server_round, parameters)
        self._central_metrics = outcome[1] if outcome else {}
        return outcome

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        proxies = self._connected(client_manager, self.min_evaluate_clients) if self.fraction_evaluate else {}
        eligible = self.referee.eligible(proxies)
        seats = min(self.num_evaluation_clients(len(proxies))[0], len(eligible))
        if not seats:
            self._record({})
            return []
        config = self.on_evaluate_config_fn(server_round) if self.on_evaluate_config_fn else {}
        chosen = uniform(self.referee.pipeline.seed)(server_round, eligible, seats)
        return [(proxies[client], EvaluateIns(parameters, config)) for client in chosen]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        submissions = [
            Submission(
                str(proxy.cid),
                claim=reply.num_examples,
                problem="" if agreed([{"loss": reply.loss}])[0] else "its loss is not finite",
                source=reply,
            )
            for proxy, reply in results
        ]
        admitted, rejected = admit(submissions, None)
        for verdict in rejected:
            logger.warning("Client %s's evaluation rejected: %s", verdict.client, verdict.reason)
        claims = WeightBound().bound([s.client for s in admitted], [s.claim for s in admitted])
        proxies = {str(proxy.cid): proxy for proxy, _ in results}
        sound = [(proxies[c], reply) for c, reply in _comparable(list(zip(admitted, claims, strict=True)))]
        loss, metrics = super().aggregate_evaluate(server_round, sound, failures)
        self._record(metrics)
        return loss, metrics

    def _record(self, federated_metrics: Metrics) -> None:
        if self._recording:
            self._recording.add_scores(federated_metrics)
            self._recording.add_scores(self._central_metrics)
            self._recording.flush()


def _comparable(weighted: Sequence[tuple[Submission, float]]) -> list[tuple[str, Any]]:
    """Each client's reply with its bounded claim, where its metrics can be averaged with the others'."""
    reports = agreed([submission.source.metrics for submission, _ in weighted])
    return [
        (submission.client, replace(submission.source, num_examples=max(1, round(claim)), metrics=report))
        for (submission, claim), report in zip(weighted, reports, strict=True)
        if report is not None
    ]
