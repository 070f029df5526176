"""A deployment's clients, as the round loop sees them."""

import json
from collections.abc import Callable, Collection
from typing import Any

from fedcouple.defence.pipeline import RoundResult
from fedcouple.runs.folder import RunFolder
from fedcouple.server.jobs import Job
from fedcouple.server.overseer import Overseer
from fedcouple.server.quorum import Attendance, Quorum
from fedcouple.strategies.coordinator import Coordinator
from fedcouple.tasks.loading import shared_task


class DeployedClients:
    """The loop's pool and its overseer: an operator may have to ban or pardon for a round to start."""

    def __init__(
        self, job: Job, attendance: Callable[[], Attendance], operator: Overseer, say: Callable[[str], None]
    ) -> None:
        folder = RunFolder(job.out)
        resumed = bool(job.done or folder.numbers_of("checkpoints"))
        self._quorum = Quorum(attendance, say, job.config.federation.per_round, resumed)
        self._operator, self._excluded = operator, job.config.federation.exclude
        self._ready: dict[str, int] = {}
        schema = shared_task(job.config.data).schema
        self._instruction: dict[str, str | int] = {
            "training": job.config.training.model_dump_json(by_alias=True, exclude_none=True),
            "schema": schema.to_json(),
        }
        if frozen := folder.about.get("frozen"):  # they do not travel, so each site checks its own
            self._instruction["frozen"] = json.dumps(frozen)

    def before_round(self, coordinator: Coordinator) -> None:
        def left_out() -> Collection[str]:
            self._operator.before_round(coordinator)
            return {*self._excluded, *coordinator.banned}

        self._ready = self._quorum.wait(left_out)

    def after_round(self, result: RoundResult) -> dict[str, Any]:
        return self._operator.after_round(result)

    def online(self, left_out: Collection[str]) -> dict[str, int]:
        return self._ready

    def instruction(self, client: str) -> dict[str, str | int]:
        return self._instruction
