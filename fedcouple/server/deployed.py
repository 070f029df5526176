"""A deployment's ServerApp. Its settings come by the environment: every node is sent the run config."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcouple.runs.folder import RunFolder
from fedcouple.server.channel import CHANNEL_VARIABLE, RUN_VARIABLE, GatewayChannel
from fedcouple.server.gated_grid import GatedGrid
from fedcouple.server.jobs import Job
from fedcouple.server.loop import run_job
from fedcouple.server.quorum import Quorum
from fedcouple.tasks.loading import load_task

app = ServerApp()


class DeployedClients:
    def __init__(self, channel: GatewayChannel, job: Job) -> None:
        resumed = bool(RunFolder(job.out).numbers_of("checkpoints"))
        self._quorum = Quorum(channel, job.config.federation.per_round, resumed)
        self._instruction: dict[str, str | int] = {
            "training": job.config.training.model_dump_json(by_alias=True, exclude_none=True),
            "schema": load_task(job.config.data).schema.to_json(),
        }

    def online(self, left_out: Collection[str]) -> dict[str, int]:
        return self._quorum.wait(left_out)

    def instruction(self, client: str) -> dict[str, str | int]:
        return self._instruction


@app.main()
def main(grid: Grid, context: Context) -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)  # the launcher reads the run folder instead
    job = Job.read(Path(os.environ[RUN_VARIABLE]))
    channel = GatewayChannel(Path(os.environ[CHANNEL_VARIABLE]))
    run_job(GatedGrid(grid, channel, job.config.federation.deadline), job, DeployedClients(channel, job))
