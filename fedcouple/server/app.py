"""The simulation's ServerApp: one job under `flwr run`, or a list of them under fedcouple's own engine."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.writer import mark
from fedcouple.scenario.truth import Scenario
from fedcouple.server.checks import checked_config
from fedcouple.server.clients import SimulatedClients
from fedcouple.server.jobs import Job, fresh_folder, prepare
from fedcouple.server.loop import run_job

logger = logging.getLogger("flwr")
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = {key: str(value) for key, value in context.run_config.items()}
    config = checked_config(settings["config"], [part for part in settings["set"].split(";") if part.strip()])
    job = prepare(config, Path(settings["out"] or fresh_folder(Path.home() / "fedcouple-runs", config)))
    simulate(grid, job)
    logger.info("The run is in %s", job.out)
    from fedcouple.report.page import closing_report  # loads Matplotlib, which a list of jobs never needs

    closing_report(job.out)


def simulate(grid: Grid, job: Job) -> None:
    scenario = Scenario(job.config)
    run_job(grid, job, SimulatedClients(grid, scenario), scenario)


def run_after(job: Job, grid: Grid, origin_failure: str | None) -> str | None:
    """Runs a job, unless the one that it starts from failed. Gives the cause of a failure, and records it."""
    if origin_failure:
        mark(RunFolder(job.out), "failed", error=f"The rounds that it starts from failed: {origin_failure}")
        return origin_failure
    try:
        simulate(grid, job)
    except Exception as error:
        logger.exception("%s failed", job.out)
        return str(error) or type(error).__name__
    return None


def run_jobs(grid: Grid | Callable[[Job], Grid], jobs: list[Job], at_once: int) -> None:
    """Run each job after the one that it starts from, which must come earlier in the list.

    A job that fails says so in its folder, and costs only the jobs that start from it.
    """
    started: dict[Path | None, Future[str | None]] = {}

    def run(job: Job) -> str | None:
        origin = started.get(RunFolder(job.out).origin)
        failure = origin.result() if origin else None
        return run_after(job, grid if isinstance(grid, Grid) else grid(job), failure)

    with ThreadPoolExecutor(at_once) as pool:
        for job in jobs:
            started[job.out] = pool.submit(run, job)
    failures = [future.result() for future in started.values()]
    if failures and all(failures):
        raise FedcoupleError(failures[0])
