"""Somebody else's strategy for the Message API, behind the filter."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedcouple.defence.layout import Arrays
from fedcouple.strategies.codec import from_record, to_record
from fedcouple.strategies.combinations import is_flowers, layers, replaced
from fedcouple.strategies.coordinator import Passed
from fedcouple.strategies.exchange import ForwardingGrid
from fedcouple.strategies.intake import MAX_CLAIM, Submission, sound
from fedcouple.strategies.messages import metrics_key, model_key
from fedcouple.strategies.metrics import conformed

HOOKS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
LOOKS_BEFORE_WAITING = 2  # Flower's strategies count the nodes, then sample them

Summarise = Callable[[Sequence[Submission]], MetricRecord]


class _SomeNodes(ForwardingGrid):
    """A grid on which only `shown` are connected. A strategy that waits for more also sees the `rest`."""

    def __init__(self, grid: Grid, shown: Collection[int], rest: Collection[int]) -> None:
        super().__init__(grid)
        self._shown, self._rest, self._looks = list(shown), rest, 0

    def get_node_ids(self) -> list[int]:
        self._looks += 1
        if self._looks > LOOKS_BEFORE_WAITING and self._rest:
            return list(dict.fromkeys([*self.inner.get_node_ids(), *self._rest]))
        return list(self._shown)

    def get_nodes(self) -> Iterable[Any]:
        shown = set(self.get_node_ids())
        return [node for node in self.inner.get_nodes() if node.node_id in shown]


class Wrapped:
    """It keeps its sampling, its messages and its state, and is handed the replies that passed."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.layers = layers(strategy, Strategy)
        self.core = self.layers[-1]  # the one with FedAvg's options, if any has them
        self._own_hooks: dict[str, Any] = {}

    def _hook(self, name: str) -> Any:
        return self._own_hooks.get(name) or getattr(self.strategy, name)

    def is_flowers(self, name: str) -> bool:
        """Whether a hook is Flower's own throughout. Those raise unless all replies are built alike."""
        return all(is_flowers(getattr(type(layer), name)) for layer in self.layers)

    def start(self, outer: Strategy, *arguments: Any, **options: Any) -> Result:
        """Its own loop, which calls the hooks of `outer`."""
        self._own_hooks = {name: getattr(self.strategy, name) for name in HOOKS}
        try:
            with replaced(self.strategy, {name: getattr(outer, name) for name in HOOKS}):
                return self.strategy.start(*arguments, **options)
        finally:
            self._own_hooks = {}

    def configure_seated(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid, seated: Collection[int]
    ) -> list[Message]:
        """Its training instructions, where the clients are already drawn: it neither samples nor waits."""
        everyone = {"fraction_train": 1.0, "min_train_nodes": 0, "min_available_nodes": 0}
        with replaced(self.core, {name: n for name, n in everyone.items() if hasattr(self.core, name)}):
            return list(self._hook("configure_train")(number, arrays, config, _SomeNodes(grid, seated, ())))

    def configure(
        self,
        kind: str,
        number: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
        banned: Collection[int],
    ) -> list[Message]:
        """Its own choice of clients. It sees as few of the banned as it can without waiting for ever."""
        if banned:
            minima = [getattr(self.core, name, None) for name in ("min_available_nodes", f"min_{kind}_nodes")]
            connected = list(grid.get_node_ids())
            shown = [node for node in connected if node not in banned]
            needed = len(connected) if None in minima else max(n or 0 for n in minima)
            grid = _SomeNodes(grid, shown + list(banned)[: max(0, needed - len(shown))], banned)
        return list(self._hook(f"configure_{kind}")(number, arrays, config, grid))

    def screen_records(self, name: str, submissions: Sequence[Submission]) -> None:
        """For a strategy that defines its own replies: the majority shows what one looks like."""
        if self.is_flowers(name):
            return
        replies = sound(submissions)
        kinds = [frozenset((key, type(r)) for key, r in s.source.content.items()) for s in replies]
        for usual, count in Counter(kinds).most_common(1):
            for submission, kind in zip(replies, kinds, strict=True):
                if kind != usual and 2 * count > len(replies):
                    submission.refuse("its records differ from the other clients'", structural=True)
        if 2 * sum(submission.claim is None for submission in replies) > len(replies):
            for submission in replies:
                submission.claim = 1  # it does not weigh by examples

    def aggregate_train(
        self, number: int, passed: list[Passed], keys: tuple[str, str], summarise: Summarise | None
    ) -> tuple[Arrays | None, MetricRecord | None]:
        """`keys` are those of the weight and of the model's record."""
        submissions = [reply.submission for reply in passed]
        replies = self._replies("aggregate_train", submissions, [reply.weight for reply in passed], keys[0])
        for reply, bounded in zip(replies, passed, strict=True):
            key = str(model_key(reply.content, keys[1]))
            if self.is_flowers("aggregate_train"):
                del reply.content[key]
                key = keys[1]
            reply.content[key] = to_record(bounded.arrays)
        record, metrics = self._aggregate("train", number, replies, submissions, summarise)
        return from_record(record) if record else None, metrics

    def aggregate_evaluate(
        self, number: int, submissions: Sequence[Submission], weight_key: str, summarise: Summarise | None
    ) -> MetricRecord | None:
        replies = self._replies("aggregate_evaluate", submissions, [s.claim for s in submissions], weight_key)
        return self._aggregate("evaluate", number, replies, submissions, summarise)

    def _replies(
        self, name: str, submissions: Sequence[Submission], weights: Sequence[float], weight_key: str
    ) -> list[Message]:
        """Copies of the replies with these weights, in which no client's metrics can end the run."""
        flowers, replies = self.is_flowers(name), []
        names = Counter(frozenset(submission.metrics) for submission in submissions)
        has_usual_names = any(2 * count > len(submissions) for count in names.values())
        alike = conformed([submission.metrics for submission in submissions])
        for submission, weight, report in zip(submissions, weights, alike, strict=True):
            replies.append(reply := copy(submission.source))
            reply.content = content = RecordDict(dict(reply.content.items()))
            if (key := metrics_key(content, weight_key)) is None:
                continue
            is_odd = has_usual_names and 2 * names[frozenset(submission.metrics)] <= len(submissions)
            values = report if flowers or is_odd else dict(submission.metrics)
            if weight_key in content[key]:
                values[weight_key] = (
                    content[key][weight_key] if weight == submission.claim < MAX_CLAIM else weight
                )
            if flowers:
                del content[key]
            content["metrics" if flowers else key] = MetricRecord(values)
        return replies

    def _aggregate(
        self,
        kind: str,
        number: int,
        replies: list[Message],
        submissions: Sequence[Submission],
        summarise: Summarise | None,
    ) -> Any:
        """Where it aggregates metrics as FedAvg does, that step is given the replies as they were sent."""
        name = f"{kind}_metrics_aggr_fn"
        originals = {id(reply.content): s for reply, s in zip(replies, submissions, strict=True)}
        own = getattr(self.core, name, None)

        def as_sent(contents: list[RecordDict], weight_key: str) -> MetricRecord:
            if summarise and all(id(content) in originals for content in contents):
                return summarise([originals[id(content)] for content in contents])
            return own(contents, weight_key)  # type: ignore[misc]

        attributes: Mapping[str, Any] = {name: as_sent} if own else {}
        with replaced(self.core, attributes):
            return self._hook(f"aggregate_{kind}")(number, replies)
