"""Runs jobs on Flower's Ray simulation engine, under a SuperLink of their own."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence

from flwr.proto.federation_config_pb2 import SimulationConfig

from fedcouple.config import Config, Engine
from fedcouple.launch.processes import TUNED, Supervisor, free_port
from fedcouple.launch.superlink import SuperLink
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.writer import recording_failure
from fedcouple.server.jobs import Job

# Flower scans every node's queue ten times a second, so sweeps and larger federations share nodes.
MAX_NODES = 100
STATUS_SECONDS = 2.0
# Less of Ray's bookkeeping, which takes a share of the cores and has no dashboard to feed.
QUIET_RAY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "2000",
}


def worker_count(configs: Sequence[Config]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return configs[0].engine.workers or min(cores, sum(config.federation.per_round for config in configs))


def _gpus(engine: Engine) -> int:
    if engine.device == "cpu" or not shutil.which("nvidia-smi"):
        return 0
    import torch  # slow, so only where there is a driver

    return torch.cuda.device_count()


def _resources(engine: Engine, nodes: int, workers: int) -> SimulationConfig:
    resources = SimulationConfig(num_supernodes=nodes, client_resources_num_cpus=1)
    if engine.ray_address:
        resources.client_resources_num_gpus = 0.25 if engine.device == "cuda" else 0.0
    else:
        resources.init_args_num_cpus, resources.init_args_num_gpus = workers, _gpus(engine)
        if resources.init_args_num_gpus:
            resources.client_resources_num_gpus = 1 / -(-workers // resources.init_args_num_gpus)
    return resources


def simulate(jobs: Sequence[Job], on_progress: Callable[[], None] = lambda: None) -> None:
    """Returns when each job's folder says that it completed or failed. All use the first job's engine."""
    engine = jobs[0].config.engine
    seats = max(job.config.federation.per_round for job in jobs)
    workers = worker_count([job.config for job in jobs])
    at_once = -(-workers // seats) + 1  # one more than fills the workers, to cover the gaps between rounds
    nodes = min(MAX_NODES, max(job.config.federation.clients for job in jobs))
    variables = TUNED | QUIET_RAY | {"RAY_ADDRESS": engine.ray_address or "local"}
    if len(jobs) > 1:
        nodes = min(nodes, at_once * seats)
    if engine.ray_address and not engine.ray_address.startswith(("127.", "localhost:")):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # other machines must be able to reach this one
    folders = [RunFolder(job.out) for job in jobs]

    with recording_failure(*(job.out for job in jobs)), Supervisor() as supervisor:
        port = free_port()
        command = [
            "flower-superlink",
            "--insecure",
            "--simulation",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        process = supervisor.start("Flower's SuperLink", command, variables)
        process.wait_for_port(port)
        superlink = SuperLink(port)
        run_config = {"jobs": json.dumps([str(job.out) for job in jobs]), "at-once": str(at_once)}
        run_id = superlink.start_run(run_config, _resources(engine, nodes, workers))
        ask_at = time.monotonic() + STATUS_SECONDS
        while folders:
            time.sleep(0.1)
            while folders and folders[0].summary()["status"] != "running":
                folders.pop(0)
            on_progress()
            if folders and time.monotonic() > ask_at:
                ask_at += STATUS_SECONDS
                process.require_running()
                if superlink.has_finished(run_id):
                    return
