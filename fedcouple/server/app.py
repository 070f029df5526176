"""The simulation's ServerApp. It runs a list of jobs, because Flower starts Ray anew for each run."""

import json
import logging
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
    if "jobs" in settings:
        logger.setLevel(logging.ERROR)  # the launcher reads the run folders instead
        run_jobs(
            grid, [Job.read(Path(out)) for out in json.loads(settings["jobs"])], int(settings["at-once"])
        )
        return
    config = checked_config(settings["config"], [part for part in settings["set"].split(";") if part.strip()])
    job = prepare(config, Path(settings["out"] or fresh_folder(Path.home() / "fedcouple-runs", config)))
    simulate(grid, job)
    logger.info("Accuracy %.4f. The run is in %s", RunFolder(job.out).summary()["accuracy"], job.out)
    from fedcouple.report.page import closing_report  # loads Matplotlib, which a list of jobs never needs

    closing_report(job.out)


def simulate(grid: Grid, job: Job) -> None:
    scenario = Scenario(job.config)
    run_job(grid, job, SimulatedClients(grid, scenario), scenario)


def run_jobs(grid: Grid, jobs: list[Job], at_once: int) -> None:
    """Run each job after the one that it starts from, which must come earlier in the list.

    A job that fails says so in its folder, and costs only the jobs that start from it.
    """
    started: dict[str, Future[None]] = {}

    def run(job: Job) -> None:
        folder = RunFolder(job.out)
        origin = started.get(folder.about.get("origin", {}).get("path", ""))
        if origin and (error := origin.exception()):
            mark(folder, "failed", error=f"The rounds that it starts from failed: {error}")
            raise FedcoupleError(str(error))
        try:
            simulate(grid, job)
        except Exception:
            logger.exception("%s failed", job.out)
            raise

    with ThreadPoolExecutor(at_once) as pool:
        for job in jobs:
            started[str(job.out)] = pool.submit(run, job)
    failures = [error for future in started.values() if (error := future.exception())]
    if failures and len(failures) == len(jobs):
        raise FedcoupleError(str(failures[0]))
