"""The pipeline as a strategy for Flower's Message API."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from flwr.superlink.grid import HttpGrid, InMemoryGrid

from fedcouple.defence.pipeline import Pipeline
from fedcouple.defence.privacy import Privacy
from fedcouple.defence.rules.base import Mean, Rule
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.verdicts import Verdict
from fedcouple.defence.weights import WeightBound
from fedcouple.strategies.codec import to_record
from fedcouple.strategies.exchange import GuardedGrid
from fedcouple.strategies.intake import Submission, admit, rejection, submission_of
from fedcouple.strategies.metrics import agreed, round_metrics
from fedcouple.strategies.recording import Recording
from fedcouple.strategies.referee import Referee, Refereed
from fedcouple.strategies.sampling import Directory, Sampler, uniform

logger = logging.getLogger("flwr")

MetricsAggregator = Callable[[list[RecordDict], str], MetricRecord]


class FedAvgOptions(TypedDict, total=False):
    """The keyword arguments of Flower's FedAvg."""

    fraction_train: float
    fraction_evaluate: float
    min_train_nodes: int
    min_evaluate_nodes: int
    min_available_nodes: int
    weighted_by_key: str
    arrayrecord_key: str
    configrecord_key: str
    train_metrics_aggr_fn: MetricsAggregator | None
    evaluate_metrics_aggr_fn: MetricsAggregator | None


class Options(FedAvgOptions, total=False):
    """What every strategy here takes. `DefendedStrategy` describes them."""

    output_layer: str | None
    class_names: Sequence[str] | None
    run_folder: Path | str | None
    sampler: Sampler | None
    seed: int | None


class DefendedStrategy(Refereed, FedAvg):
    """Rejects bad replies, checks for λ-Coupling, and aggregates by a rule: by default plain averaging.

    output_layer: the key of the output layer's weight, where the arrays leave that ambiguous; or "none".
    class_names: for the reasons given in verdicts.
    run_folder: a new folder to record the run in, for `fedcouple report` and `fedcouple audit`.
    sampler: chooses each round's clients; by default uniformly.
    seed: makes sampling and noise repeatable, and so any ε nominal. By default they use OS entropy.
    """

    waits_for_nodes = True  # off where the caller does the waiting

    def __init__(
        self,
        *,
        rule: Rule | None = None,
        screen: Screen | None = None,
        privacy: Privacy | None = None,
        output_layer: str | None = None,
        class_names: Sequence[str] | None = None,
        run_folder: Path | str | None = None,
        sampler: Sampler | None = None,
        seed: int | None = None,
        **options: Unpack[FedAvgOptions],
    ) -> None:
        if privacy:
            options.setdefault("fraction_evaluate", 0.0)  # clients' metrics carry no noise
        super().__init__(**options)
        class_names = None if class_names is None else [str(name) for name in class_names]
        if screen:
            screen.class_names = class_names
        self.pipeline = Pipeline(
            rule or Mean(), screen=screen, privacy=privacy, output_layer=output_layer, seed=seed
        )
        self.referee = Referee(self.pipeline, sampler)
        self.evaluation_rejections: list[Verdict] = []  # of the last round
        self._directory = Directory()
        self._evaluators: Sequence[str] | None = None
        self._recording = None
        if run_folder is not None:
            self._recording = Recording(run_folder, self.referee, type(self).__name__, class_names)
        self._within_start = False

    def lift_ban(self, client: str | int) -> None:
        """Let a client, given by name or node id, take part again with a clean record."""
        if self.pipeline.screen:
            self.pipeline.screen.lift_ban(client if isinstance(client, str) else self._directory.name(client))

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Flower's own loop, with its grids guarded against replies that would end the run."""

        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            metrics = evaluate_fn(number, arrays) if evaluate_fn else None
            if self._recording:
                self._recording.add_scores(metrics)
                self._recording.flush()
            return metrics

        guarded = GuardedGrid(grid) if isinstance(grid, HttpGrid | InMemoryGrid) else grid
        evaluation = evaluate if self._recording else evaluate_fn
        self._within_start = True
        try:
            result = super().start(
                guarded, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluation
            )
        finally:
            self._within_start = False
        if not result.arrays:
            result.arrays = initial_arrays
        if self._recording:
            self._recording.complete()
        return result

    def _connected(self, grid: Grid, fraction: float, minimum: int) -> tuple[dict[str, int], int]:
        """The connected clients and the number of seats. Nobody waits for the banned to come back."""
        needed = max(self.min_available_nodes, minimum) - len(self.referee.banned)
        nodes = self._directory.connected(grid, needed if self.waits_for_nodes else 0)
        return nodes, max(int(len(nodes) * fraction), minimum)

    def _instructions(
        self, kind: str, number: int, arrays: ArrayRecord, config: ConfigRecord, node_ids: list[int]
    ) -> list[Message]:
        config["server-round"] = number
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node_id, kind) for node_id in node_ids]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes, seats = self._connected(grid, self.fraction_train, self.min_train_nodes)
        model = {name: array.numpy() for name, array in arrays.items()}
        seated = self.referee.open_round(server_round, model, nodes, seats)
        logger.info("configure_train: Sampled %d nodes (out of %d)", len(seated), len(nodes))
        return self._instructions(MessageType.TRAIN, server_round, arrays, config, [nodes[c] for c in seated])

    def _submissions(self, replies: Iterable[Message], *, with_arrays: bool) -> list[Submission]:
        name = self._directory.name
        return [
            submission_of(
                reply, name(reply.metadata.src_node_id), self.weighted_by_key, with_arrays=with_arrays
            )
            for reply in replies
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        model, result, used = self.referee.close_round(
            server_round, self._submissions(replies, with_arrays=True)
        )
        metrics = MetricRecord()
        if not self.pipeline.privacy:
            metrics = self._average(used, self.train_metrics_aggr_fn)[0] or metrics
        metrics.update(round_metrics(result))
        if self._recording:
            self._recording.hold_round()
            if not self._within_start:
                self._recording.flush()
        return (None if model is None else to_record(model)), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_evaluate:
            return []
        nodes, seats = self._connected(grid, self.fraction_evaluate, self.min_evaluate_nodes)
        eligible = self.referee.eligible(nodes)
        self._evaluators = uniform(self.pipeline.seed)(server_round, eligible, min(seats, len(eligible)))
        node_ids = [nodes[client] for client in self._evaluators]
        return self._instructions(MessageType.EVALUATE, server_round, arrays, config, node_ids)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        admitted, rejected = admit(self._submissions(replies, with_arrays=False), self._evaluators)
        self._evaluators = None
        claims = WeightBound().bound([s.client for s in admitted], [s.claim for s in admitted])
        metrics, left_out = self._average(
            list(zip(admitted, claims, strict=True)), self.evaluate_metrics_aggr_fn
        )
        rejected += [
            rejection(client, "its metrics are missing, misshapen or not finite") for client in left_out
        ]
        self.evaluation_rejections = rejected
        for verdict in rejected:
            logger.warning("Client %s's evaluation rejected: %s", verdict.client, verdict.reason)
        if metrics is not None:
            self.referee.void_privacy("clients' evaluation metrics were released without noise")
        if self._recording:
            self._recording.add_scores(metrics)
        return metrics

    def _average(
        self, weighted: Sequence[tuple[Submission, float]], aggregator: MetricsAggregator
    ) -> tuple[MetricRecord | None, list[str]]:
        """The average of the clients' metrics, and the clients whose metrics could not join it."""
        records = [next(iter(s.source.content.metric_records.items())) for s, _ in weighted]
        reports = agreed([{**record, self.weighted_by_key: 1} for _, record in records])
        contents, left_out = [], []
        for (submission, claim), (key, _), report in zip(weighted, records, reports, strict=True):
            if report is None:
                left_out.append(submission.client)
            else:
                contents.append(
                    RecordDict({key: MetricRecord({**report, self.weighted_by_key: float(claim)})})
                )
        return (aggregator(contents, self.weighted_by_key) if contents else None), left_out
