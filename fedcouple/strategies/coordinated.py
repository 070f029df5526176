"""What a strategy shows of its rounds, on either of Flower's APIs."""

from collections.abc import Callable
from typing import Any

from fedcouple.defence.layout import Arrays
from fedcouple.defence.pipeline import Pipeline, RoundResult
from fedcouple.defence.verdicts import Verdict
from fedcouple.strategies.coordinator import Coordinator


class _view[Value]:
    """A property that gives way to a subclass's own attribute. Many have a `self.model`."""

    def __init__(self, read: Callable[[Any], Value]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, strategy: Any, kind: type | None = None) -> Value:
        return self if strategy is None else self._read(strategy)  # type: ignore[return-value]


class Coordinated:
    coordinator: Coordinator

    @_view
    def pipeline(self) -> Pipeline:
        return self.coordinator.pipeline

    @_view
    def last_round(self) -> RoundResult | None:
        """The last round's verdicts, coupling check and privacy guarantee."""
        return self.coordinator.last_round

    @_view
    def rounds_done(self) -> int:
        """How many rounds there have been, with those of a run folder that was resumed."""
        return self.coordinator.rounds_done

    @_view
    def model(self) -> Arrays:
        """The global model as it stands, as NumPy arrays by name."""
        return self.coordinator.model

    @_view
    def verdicts(self) -> list[Verdict]:
        """The last round's. A client is named by its registered name, or else by its node id or `cid`."""
        result = self.coordinator.last_round
        return result.verdicts if result else []

    @_view
    def evaluation_rejections(self) -> list[Verdict]:
        """The clients whose last evaluation was left out."""
        return self.coordinator.evaluation_rejections

    @_view
    def banned(self) -> dict[str, str]:
        """The banned clients, each with the reason."""
        return dict(self.coordinator.banned)

    def lift_ban(self, client: str | int) -> None:
        """Let a client take part again with a clean record."""
        if self.coordinator.pipeline.screen:
            self.coordinator.pipeline.screen.lift_ban(str(client))

    def finish(self) -> None:
        """Mark the run folder as completed. `start` does so itself; no other loop says when it ends."""
        self.coordinator.finish()
