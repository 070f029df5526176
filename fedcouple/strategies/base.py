"""The pipeline as a strategy for Flower's Message API."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from fedcouple.defence.layout import Arrays
from fedcouple.defence.privacy import Privacy
from fedcouple.defence.rules.base import Rule
from fedcouple.defence.screening.screen import Screen
from fedcouple.strategies.codec import from_record, to_record
from fedcouple.strategies.combinations import is_flowers, pass_on, refuse_private_aggregator
from fedcouple.strategies.coordinated import Coordinated
from fedcouple.strategies.coordinator import (
    DIFFERENT_MODELS,
    Coordinator,
    Passed,
)
from fedcouple.strategies.exchange import LoopGrid
from fedcouple.strategies.hooks import bypass_in_replay, surround
from fedcouple.strategies.intake import Submission
from fedcouple.strategies.messages import model_key, submission_of
from fedcouple.strategies.metrics import averages, bounded_figures, call_as_sent, round_metrics
from fedcouple.strategies.options import CommonOptions, FedAvgOptions, MetricsAggregator, Options, take
from fedcouple.strategies.sampling import Directory
from fedcouple.strategies.wrapped import HOOKS, Wrapped

logger = logging.getLogger("flwr")

_TRAINING_SEATS = {"fraction_train", "min_train_nodes"}


class DefendedStrategy(Coordinated, FedAvg):
    """Rejects bad replies, checks for λ-Coupling, and aggregates: by default by plain averaging.

    It takes the keyword arguments of Flower's FedAvg, and these:

    rule, screen, privacy: the pipeline's stages.
    aggregator: in place of `rule` and `privacy`, any strategy for the Message API. It keeps its sampling,
        its messages and its state, and gets the replies that passed, already bounded.
        FedAvg's arguments, if given here too, replace its own.
    output_layer: the key of the output layer's weight, where the arrays leave that ambiguous; or "none".
    class_names: for the reasons given in verdicts.
    run_folder: where to record the run, for `fedcouple report` and `fedcouple audit`. A run that is
        already there is resumed, with its model, evidence and bans.
    sampler: chooses each round's clients; by default uniformly.
    seed: makes sampling and noise repeatable, and so any ε nominal. By default they use OS entropy.
    on_verdict: called with the round's number and each of its verdicts.
    clients_send: "models", or "deltas" where a reply is the trained model minus the one received.
        By default models, and the filter raises if they look like deltas.
    """

    waits_for_nodes = True  # off where the caller does the waiting
    _options: dict[str, Any]  # as given, for a filter in front of this strategy

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _surround_hooks(cls)

    def __init__(
        self,
        *,
        rule: Rule | None = None,
        screen: Screen | None = None,
        privacy: Privacy | None = None,
        aggregator: Strategy | None = None,
        **options: Unpack[Options],
    ) -> None:
        given: dict[str, Any] = dict(options)
        self.aggregator, self._wrapped = aggregator, None
        if aggregator is not None:
            if rule or privacy:
                raise TypeError("Give either an aggregator, or a rule and privacy.")
            if isinstance(aggregator, DefendedStrategy) and aggregator.is_only_stages():
                rule, privacy, given = (
                    aggregator.coordinator.pipeline.rule,
                    aggregator.coordinator.pipeline.privacy,
                    aggregator._options | given,
                )
            elif isinstance(aggregator, Strategy):
                self._wrapped = Wrapped(aggregator)
            else:
                raise TypeError(
                    f"aggregator must be a flwr.serverapp.strategy.Strategy, not {aggregator!r:.80}. "
                    "For flwr.server.strategy, use fedcouple.strategies.legacy.CouplingFilter."
                )
        self._options = {name: value for name, value in given.items() if name != "run_folder"}
        common = take(CommonOptions, given)
        self._draws_seats = not self._wrapped or bool(common.get("sampler") or given.keys() & _TRAINING_SEATS)
        if self._wrapped:
            if screen:
                refuse_private_aggregator(self._wrapped.layers)
            core = self._wrapped.core
            # The filter can draw the seats for any strategy, so only the rest must be the aggregator's own.
            seating = {*_TRAINING_SEATS, "min_available_nodes", "weighted_by_key", "arrayrecord_key"}
            pass_on({n: v for n, v in given.items() if hasattr(core, n) or n not in seating}, core)
            given = {n: getattr(core, n) for n in FedAvgOptions.__annotations__ if hasattr(core, n)} | given
        if privacy:
            given.setdefault("fraction_evaluate", 0.0)  # clients' metrics carry no noise
        super().__init__(**given)
        self.coordinator = Coordinator(type(self).__name__, rule, screen, privacy, **common)
        self._directory = Directory()
        self._connected: dict[str, int] | None = None
        self._within_start = False
        self._recorded_model: ArrayRecord | None = None

    def is_only_stages(self) -> bool:
        """Whether its rule, privacy and options are all there is to it."""
        overridden = any(
            getattr(type(self), n) is not getattr(DefendedStrategy, n) for n in (*HOOKS, "start")
        )
        return not (overridden or self._wrapped or self.coordinator.pipeline.screen)

    def require_exact_replies(self) -> None:
        """Keep the model's arrays and dtypes as they are, whatever most clients send."""
        self.coordinator.intake.exact = True

    def lift_ban(self, client: str | int) -> None:
        """Let a client, given by name or node id, take part again with a clean record."""
        super().lift_ban(client if isinstance(client, str) else self._directory.name(client))

    def summary(self) -> None:
        if self._wrapped:
            self._wrapped.strategy.summary()
        else:
            super().summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """Flower's own loop, with its grids guarded against replies that would end the run."""
        coordinator = self.coordinator
        if resumed := coordinator.model_to_resume(partial(from_record, initial_arrays)):
            initial_arrays = to_record(resumed)

        def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            if coordinator.is_replaying:
                return None
            metrics = evaluate_fn(number, arrays) if evaluate_fn else None
            coordinator.add_scores(metrics, final=True)
            coordinator.record()
            return metrics

        def stop(number: int, result: Result) -> bool:
            return bool(should_stop and not coordinator.is_replaying and should_stop(number, result))

        loop: Callable[..., Result] = super().start
        if self._wrapped and not is_flowers(self._wrapped.strategy.start):
            loop = partial(self._wrapped.start, self)
        evaluation = evaluate if coordinator.records else evaluate_fn
        arguments = initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluation
        # Somebody else's loop may know no `should_stop`.
        stopping = {"should_stop": stop} if should_stop else {}
        self._within_start = True
        try:
            result = loop(LoopGrid(grid, timeout), *arguments, **stopping)
        finally:
            self._within_start = False
            coordinator.record()
        coordinator.finish()
        return result

    def _draw(self, kind: str, number: int, grid: Grid, fraction: float, minimum: int) -> list[int]:
        if not fraction:
            return []
        needed = max(self.min_available_nodes, minimum) if self.waits_for_nodes else 0
        self._connected = nodes = self._directory.connected(grid, needed, lambda: self.coordinator.banned)
        seats = max(int(len(nodes) * fraction), minimum)
        seated = self.coordinator.draw(number, nodes, seats, training=kind == MessageType.TRAIN)
        logger.info("configure_%s: Sampled %d nodes (out of %d)", kind, len(seated), len(nodes))
        return [nodes[client] for client in seated]

    def _instructions(
        self, kind: str, number: int, arrays: ArrayRecord, config: ConfigRecord, node_ids: list[int]
    ) -> list[Message]:
        config["server-round"] = number
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node_id, kind) for node_id in node_ids]

    def _banned_nodes(self, grid: Grid) -> list[int]:
        if not self.coordinator.banned:
            return []
        self._directory.connected(grid)
        known = self._directory.known()
        # After a restart, a banned node that stays away is known only by the id that it was banned under.
        return [known.get(c) or int(c) for c in self.coordinator.banned if c in known or c.isdecimal()]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        kind = MessageType.TRAIN
        if self._wrapped and not self._draws_seats:
            return self._wrapped.configure(kind, server_round, arrays, config, grid, self._banned_nodes(grid))
        seated = self._draw(kind, server_round, grid, self.fraction_train, self.min_train_nodes)
        if self._wrapped:
            return self._wrapped.configure_seated(server_round, arrays, config, grid, seated)
        return self._instructions(kind, server_round, arrays, config, seated)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        kind = MessageType.EVALUATE
        if self._wrapped:
            return self._wrapped.configure(kind, server_round, arrays, config, grid, self._banned_nodes(grid))
        seated = self._draw(kind, server_round, grid, self.fraction_evaluate, self.min_evaluate_nodes)
        return self._instructions(kind, server_round, arrays, config, seated)

    def _allowed(
        self, instructions: list[Message], grid: Grid
    ) -> tuple[list[Message], list[str], dict[str, int]]:
        """The instructions without those to the banned, their clients, and all that are connected."""
        nodes, self._connected = self._connected, None
        if nodes is None:
            nodes = self._directory.connected(grid) if instructions else {}
        self.coordinator.note_unnamed(name for name, node_id in nodes.items() if name == str(node_id))
        name, banned = self._directory.name, self.coordinator.banned
        allowed = [message for message in instructions if name(message.metadata.dst_node_id) not in banned]
        return allowed, [name(message.metadata.dst_node_id) for message in allowed], nodes

    def _open_round(
        self,
        instructions: list[Message],
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        *_: Any,
        **__: Any,
    ) -> list[Message]:
        instructions, asked, connected = self._allowed(instructions, grid)
        contents = {id(message.content): message.content for message in instructions}.values()
        sent = [c.array_records[key] for c in contents if (key := model_key(c, self.arrayrecord_key))]
        if any(record is not sent[0] and dict(record) != dict(sent[0]) for record in sent):
            self.coordinator.notice(DIFFERENT_MODELS)
        self.coordinator.open_round(from_record(sent[0] if sent else arrays), asked, connected)
        return instructions

    def _open_evaluation(
        self,
        instructions: list[Message],
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        *_: Any,
        **__: Any,
    ) -> list[Message]:
        instructions, asked, _nodes = self._allowed(instructions, grid)
        self.coordinator.open_evaluation(asked)
        self.coordinator.adopt(partial(from_record, arrays))
        return instructions

    def _submissions(self, hook: str, replies: Iterable[Message], arrays_key: str | None) -> list[Submission]:
        name, wrapped = self._directory.name, self._wrapped
        read = partial(submission_of, any_records=wrapped is not None and not wrapped.is_flowers(hook))
        submissions = [
            read(r, name(r.metadata.src_node_id), self.weighted_by_key, arrays_key) for r in replies
        ]
        if wrapped:
            wrapped.screen_records(hook, submissions)
        return submissions

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        summarise = partial(self._summarise, self.train_metrics_aggr_fn)
        figures: dict[str, Any] = {}

        def aggregate(passed: list[Passed]) -> Arrays | None:
            assert self._wrapped
            if any(len(reply.submission.source.content.array_records) > 1 for reply in passed):
                self.coordinator.notice("Replies hold several array records. Only the model's is screened.")
            keys = self.weighted_by_key, self.arrayrecord_key
            arrays, metrics = self._wrapped.aggregate_train(server_round, passed, keys, summarise)
            figures.update(metrics or {})
            return arrays

        submissions = self._submissions("aggregate_train", replies, self.arrayrecord_key)
        arrays, result, used = self.coordinator.close_round(
            server_round, submissions, aggregate if self._wrapped else None
        )
        if used and not self.coordinator.pipeline.privacy:
            figures.update({} if self._wrapped else summarise(used) or {})
            figures.update(bounded_figures(used, figures))
        if not self._within_start:
            self.coordinator.record()
        return (None if arrays is None else to_record(arrays)), MetricRecord(figures | round_metrics(result))

    def _replayed(self) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._recorded_model is None and not self.coordinator.intake.deltas:
            self._recorded_model = to_record(self.coordinator.model)
        return self._recorded_model, None if self._within_start else MetricRecord()

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        submissions = self._submissions("aggregate_evaluate", replies, None)
        admitted = self.coordinator.admit_evaluations(submissions)
        summarise, metrics = partial(self._summarise, self.evaluate_metrics_aggr_fn), None
        if self._wrapped and (admitted or not submissions):
            metrics = self._wrapped.aggregate_evaluate(
                server_round, admitted, self.weighted_by_key, summarise
            )
        elif admitted:
            metrics = summarise(admitted)
        if metrics:
            metrics.update(bounded_figures(admitted, metrics))
        self.coordinator.add_scores(metrics)
        return metrics

    def _summarise(self, function: MetricsAggregator, submissions: Sequence[Submission]) -> MetricRecord:
        """The clients' metrics by the app's own function, or else each by its weighted mean."""
        if is_flowers(function):
            return MetricRecord(averages([s.metrics for s in submissions], [s.claim for s in submissions]))
        return call_as_sent(
            lambda some: function([s.source.content for s in some], self.weighted_by_key), submissions
        )


def _surround_hooks(kind: type[DefendedStrategy]) -> None:
    surround(
        kind,
        "configure_train",
        kind._open_round,
        lambda self: self.coordinator.begin_round(evaluates=bool(self.fraction_evaluate)),
    )
    surround(kind, "configure_evaluate", kind._open_evaluation)
    bypass_in_replay(kind, "aggregate_train", kind._replayed)
    bypass_in_replay(kind, "aggregate_evaluate", lambda _: None)


_surround_hooks(DefendedStrategy)
