"""What a deployment does around each of a job's rounds."""

from typing import Any, Protocol

from fedcouple.defence.pipeline import RoundResult
from fedcouple.strategies.coordinator import Coordinator


class Overseer(Protocol):
    def before_round(self, coordinator: Coordinator) -> None:
        """Returns when the round may start. It may change who is banned."""

    def after_round(self, result: RoundResult) -> dict[str, Any]:
        """What to add to the round's line."""
