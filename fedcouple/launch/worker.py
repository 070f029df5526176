"""What the engine's processes do. Each function imports what it needs, since the driver may need none."""

import contextlib
import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flwr.app import Message

    from fedcouple.server.direct_grid import Deliver
    from fedcouple.server.jobs import Job


def load() -> None:
    """Imports both apps, once in a process."""
    _import_apps()  # Ray takes only plain functions as tasks


@cache
def _import_apps() -> None:
    gc.disable()  # imports make no garbage, and looking for it takes a sixth of their time
    import fedcouple.client.app
    import fedcouple.server.app  # noqa: F401
    from fedcouple.server.standalone import set_identity

    gc.freeze()
    gc.enable()
    set_identity()
    logging.getLogger("flwr").setLevel(logging.ERROR)  # the command reads the run folders instead


def _cohort(job: Job) -> int:
    from fedcouple.client.app import batching
    from fedcouple.server.clients import client_settings

    with contextlib.suppress(Exception):  # the job then meets the cause itself, and records it
        if chosen := batching(client_settings(job.config)):
            return chosen.clients
    return 1


def survey(outs: list[Path]) -> tuple[dict[Path, Path | None], bool]:
    """For each job, the one among these that it starts from. And whether every round is a single cohort."""
    load()
    from fedcouple.runs.folder import RunFolder
    from fedcouple.server.jobs import Job

    origins = {out: RunFolder(out).origin for out in outs}
    are_light = all(job.config.federation.per_round <= _cohort(job) for job in map(Job.read, outs))
    return {out: origin if origin in origins else None for out, origin in origins.items()}, are_light


def answer(messages: "list[Message]") -> "list[Message]":  # noqa: UP037, since Ray evaluates them
    load()
    from fedcouple.client import app

    return app.answer(messages)


def play(out: Path, origin_failure: str | None = None) -> str | None:
    """Runs a whole federation in this process, and gives the cause if it fails."""
    load()
    from fedcouple.server.app import run_after
    from fedcouple.server.direct_grid import DirectGrid
    from fedcouple.server.jobs import Job

    job = Job.read(out)
    with ThreadPoolExecutor(1) as clients:  # a thread, so that the deadline holds
        nodes = job.config.federation.clients
        grid = DirectGrid(nodes, lambda cohort: clients.submit(answer, cohort), _cohort(job), in_process=True)
        return run_after(job, grid, origin_failure)


def serve(outs: list[Path], deliver: Deliver, workers: int) -> None:
    """Runs the jobs' ServerApps in this process, as many at once as keep `workers` busy."""
    load()
    from fedcouple.server.app import run_jobs
    from fedcouple.server.direct_grid import DirectGrid
    from fedcouple.server.jobs import Job

    jobs = [Job.read(out) for out in outs]
    cohorts = {job.out: _cohort(job) for job in jobs}
    tasks = max(-(-job.config.federation.per_round // cohorts[job.out]) for job in jobs)
    at_once = -(-workers // tasks) + 1  # one more than fills the workers, to cover the gaps between rounds
    run_jobs(lambda job: DirectGrid(job.config.federation.clients, deliver, cohorts[job.out]), jobs, at_once)


def record_crash(out: Path, error: BaseException) -> str:
    from fedcouple.errors import FedcoupleError
    from fedcouple.runs.writer import recording_failure

    cause = f"Its worker stopped: {error}"
    with contextlib.suppress(FedcoupleError), recording_failure(out):
        raise FedcoupleError(cause)
    return cause
