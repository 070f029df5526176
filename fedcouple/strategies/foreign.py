"""Runs somebody else's Flower strategy behind our sampling, intake and record of evidence."""

from collections.abc import Iterable
from typing import Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcouple.strategies.base import DefendedStrategy, Options
from fedcouple.strategies.codec import to_record
from fedcouple.strategies.exchange import GuardedGrid
from fedcouple.strategies.metrics import shared


class _Seats(GuardedGrid):
    """A grid on which only the seated nodes are connected."""

    def __init__(self, grid: Grid, node_ids: list[int]) -> None:
        super().__init__(grid)
        self._node_ids = node_ids

    def get_node_ids(self) -> list[int]:
        return self._node_ids


class ForeignStrategy(DefendedStrategy):
    """Its verdicts say what passed intake: what the other strategy does with an update cannot be seen."""

    def __init__(self, strategy: Strategy, **options: Unpack[Options]) -> None:
        if not isinstance(strategy, Strategy):
            raise TypeError(f"{type(strategy).__name__} is not a flwr.serverapp.strategy.Strategy")
        super().__init__(**options)
        self._strategy = strategy

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        seated = [m.metadata.dst_node_id for m in super().configure_train(server_round, arrays, config, grid)]
        # The seats are already drawn, so it must neither sample among them nor wait for more.
        for name, value in (("fraction_train", 1.0), ("min_train_nodes", 1), ("min_available_nodes", 1)):
            if hasattr(self._strategy, name):
                setattr(self._strategy, name, value)
        return self._strategy.configure_train(server_round, arrays, config, _Seats(grid, seated))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        before = self.referee.model
        _, _, used = self.referee.close_round(server_round, self._submissions(replies, with_arrays=True))
        # Flower's strategies raise unless all replies hold the same records and metrics.
        contents = [submission.source.content for submission, _ in used]
        reports = shared([next(iter(content.metric_records.values())) for content in contents])
        for (submission, claim), content, report in zip(used, contents, reports, strict=True):
            (model,) = content.array_records.values()
            scores = MetricRecord({**report, self.weighted_by_key: claim})
            submission.source.content = RecordDict({self.arrayrecord_key: model, "metrics": scores})
        arrays, metrics = self._strategy.aggregate_train(server_round, [s.source for s, _ in used])
        # Flower's strategies turn integer buffers into floats.
        self.referee.model = (
            {n: arrays[n].numpy().astype(a.dtype) for n, a in before.items()} if arrays else before
        )
        return to_record(self.referee.model), metrics
