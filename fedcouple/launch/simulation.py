"""Runs jobs on Ray, in processes that only this user can reach."""

import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.launch.processes import TUNED, Child, Supervisor, core_count

if TYPE_CHECKING:  # imported late, while Ray starts
    from fedcouple.server.jobs import Job

# Less of Ray's bookkeeping, which takes a share of the cores and has no dashboard to feed.
QUIET_RAY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "2000",
}


def worker_count(configs: Sequence[Config]) -> int:
    seats = sum(config.federation.per_round for config in configs)
    return configs[0].engine.workers or min(core_count(), seats)


def _ray_variables(address: str | None) -> dict[str, str]:
    if not address:
        # Ray runs the code of anyone who reaches its ports. Other users cannot read an environment.
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    variables = {}
    if (token := Path.home() / ".ray" / "auth_token").is_file():  # which the private home would hide
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    if not address.startswith(("127.", "localhost:")):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # other machines must be able to reach this one
    return variables


class Simulator:
    """Ray as it starts, waiting for one list of jobs."""

    def __init__(self, engine: Child, orders: Path) -> None:
        self._engine, self._orders = engine, orders

    def run(self, jobs: Sequence[Job], on_progress: Callable[[], None] = lambda: None) -> None:
        """Returns when each job's folder says that it completed or failed."""
        from fedcouple.runs.folder import RunFolder
        from fedcouple.runs.storage import write_atomically
        from fedcouple.runs.writer import recording_failure
        from fedcouple.tasks.loading import shared_task

        folders = [RunFolder(job.out) for job in jobs]
        has_images = any(len(shared_task(job.config.data).schema.shape) == 3 for job in jobs)
        orders = {"outs": [str(job.out) for job in jobs], "looks_heavy": has_images}
        with recording_failure(*(job.out for job in jobs)):
            write_atomically(self._orders, json.dumps(orders).encode())
            while folders:
                time.sleep(max(0.05, len(jobs) / 2000))  # following many folders takes time
                has_stopped = self._engine.exit_code is not None
                while folders and folders[0].summary()["status"] != "running":
                    folders.pop(0)
                on_progress()
                if folders and has_stopped:
                    raise FedcoupleError(f"The Ray engine stopped:\n{self._engine.log_tail(8)}")


@contextmanager
def simulator(configs: Sequence[Config]) -> Iterator[Simulator]:
    """Starts Ray and returns at once, so that the caller can make its jobs meanwhile.

    All of them use the first config's engine.
    """
    engine = configs[0].engine.model_copy(update={"workers": worker_count(configs)})
    with Supervisor() as supervisor:
        orders = supervisor.home / "jobs.json"
        command = [
            sys.executable,
            "-P",
            "-m",
            "fedcouple.launch.engine",
            str(orders),
            engine.model_dump_json(),
        ]
        variables = TUNED | QUIET_RAY | _ray_variables(engine.ray_address)
        yield Simulator(supervisor.start("engine", command, variables), orders)
