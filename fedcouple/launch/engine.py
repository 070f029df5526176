"""The process that drives Ray for a list of jobs. It loads torch only if it must run the ServerApp itself.

Light or plentiful federations each run whole in a Ray task. Otherwise the ServerApp runs here, and each
cohort of a round's clients is a task.
"""

import json
import os
import shutil
import signal
import sys
import time
from collections import defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from fedcouple.launch import worker
from fedcouple.launch.processes import TUNED, core_count

JOBS_PER_WORKER = 4  # from here on, whole federations keep the workers about evenly busy
# Each is a Python process that loads Ray, for a dashboard, autoscaling and logs that nobody reads.
UNUSED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")


def _gpus(device: str) -> int:
    if device == "cpu" or not shutil.which("nvidia-smi"):
        return 0
    import torch  # slow, so only where there is a driver

    return torch.cuda.device_count()


def start_ray(workers: int, device: str, ray_address: str | None) -> dict[str, Any]:
    """Gives the options of a task."""
    if ray_address:
        variables = TUNED | {"PYTHONPATH": os.pathsep.join(sys.path)}
        ray.init(ray_address, log_to_driver=False, runtime_env={"env_vars": variables})
        return {"num_gpus": 0.25 if device == "cuda" else 0, "scheduling_strategy": "SPREAD"}
    gpus = _gpus(device)
    with mock.patch.multiple("ray._private.node.Node", **dict.fromkeys(UNUSED_SERVICES, mock.DEFAULT)):
        ray.init("local", num_cpus=workers, num_gpus=gpus, include_dashboard=False, log_to_driver=False)
    return {"num_gpus": gpus and 1 / -(-workers // gpus)}


class Engine:
    def __init__(self, workers: int, device: str, ray_address: str | None, **_: Any) -> None:
        self._workers, self._is_local = workers, not ray_address
        # Without `max_calls`, Ray would start a new process for each task that uses a GPU.
        remote: Any = ray.remote(num_cpus=1, max_calls=0, **start_ray(workers, device, ray_address))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the tether ends Ray faster than Ray's handler does
        self._load, self._survey, self._answer = map(remote, (worker.load, worker.survey, worker.answer))
        # Ray repeats a task whose worker dies, but a run that was cut short must be rewound first.
        self._play = remote(worker.play).options(max_retries=0)

    def run(self, orders: Path) -> None:
        # The command has a core to itself while it checks its settings.
        loading = [self._load.remote() for _ in range(max(1, min(self._workers, core_count() - 1)))]
        while not orders.exists():
            time.sleep(0.01)
        ordered = json.loads(orders.read_bytes())
        outs, looks_heavy = [Path(out) for out in ordered["outs"]], ordered["looks_heavy"]
        if len(outs) > 1 or looks_heavy:
            loading += [self._load.remote() for _ in range(self._workers - len(loading))]
        if looks_heavy:  # only a guess, so that all imports run side by side
            worker.load()
        ray.get(loading[0])  # Ray then hands the next task to that worker
        if self._is_local:  # a cluster's workers may not see the run folders
            origins, are_light = ray.get(self._survey.remote(outs))
            if are_light or list(origins.values()).count(None) >= JOBS_PER_WORKER * self._workers:
                self._run_whole(origins)
                return
        loading += [self._load.remote() for _ in range(self._workers - len(loading))]
        self._run_spread(outs)

    def _run_whole(self, origins: dict[Path, Path | None]) -> None:
        followers: dict[Path | None, list[Path]] = defaultdict(list)
        for out, origin in origins.items():
            followers[origin].append(out)
        ready = deque[tuple[Path, str | None]]((out, None) for out in followers[None])
        running: dict[Future[str | None], Path] = {}
        while ready or running:
            while ready and len(running) < 2 * self._workers:
                out, origin_failure = ready.popleft()
                running[self._play.remote(out, origin_failure).future()] = out
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                out = running.pop(future)
                error = future.exception()
                failure = worker.record_crash(out, error) if error else future.result()
                ready.extend((follower, failure) for follower in followers[out])

    def _run_spread(self, outs: list[Path]) -> None:
        workers = self._workers if self._is_local else int(ray.cluster_resources().get("CPU", 1))
        worker.serve(outs, lambda messages: self._answer.remote(messages).future(), workers)


if __name__ == "__main__":
    Engine(**json.loads(sys.argv[2])).run(Path(sys.argv[1]))
    os._exit(0)  # a client that overran its deadline must not hold the command up
