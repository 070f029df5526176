"""Whole simulations through the command line, beside stock Flower and pfl-research."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import tomli_w

from benchmarks.measure import REPOSITORY, Comparison, Timeline, median_seconds, paired, watch
from fedcouple.config import Config
from fedcouple.launch.processes import TUNED, Supervisor, core_count, free_port
from fedcouple.launch.simulation import QUIET_RAY
from fedcouple.settings import load_config
from fedcouple.tasks.loading import shared_task

FEDCOUPLE = [sys.executable, "-m", "fedcouple"]
OWN_MODEL = f"model.name={REPOSITORY / 'benchmarks' / 'own_model.py'}:LeNet"
# Baselines keep their own numbers of threads: stock Flower's server evaluates on every core.
ALLOCATOR = {name: value for name, value in TUNED.items() if name.startswith("MALLOC")}
SWEEP_SEEDS = 48

Run = tuple[Timeline, float]  # with the last accuracy


@dataclass(frozen=True)
class Job:
    source: str
    rounds: int
    changes: tuple[str, ...] = ()

    @property
    def overrides(self) -> list[str]:
        return [f"federation.rounds={self.rounds}", "attack.malicious=0", *self.changes]

    @property
    def config(self) -> Config:
        return load_config(self.source, self.overrides)


JOBS = {
    "digits": Job("digits", 40),
    "table": Job("table", 12, ("federation.clients=100",)),
    "fashion-mnist": Job("fashion-mnist", 5),
    "own-model": Job("fashion-mnist", 8, (OWN_MODEL,)),
    "cifar10": Job("cifar10", 4),
    "lfw": Job("lfw", 4),
}


def write_table(folder: Path, rows: int = 100_000) -> Path:
    """A CSV of 20 numbers and one of three classes, and a settings file that leaves all else as it is."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(rows, 20))
    labels = (np.tanh(numbers @ rng.normal(size=(20, 8))) @ rng.normal(size=(8, 3))).argmax(axis=1)
    header = ",".join([*(f"x{at}" for at in range(20)), "y"])
    np.savetxt(folder / "table.csv", np.c_[numbers, labels], "%.4g", ",", header=header, comments="")
    (folder / "table.toml").write_text(tomli_w.dumps({"data": {"path": "table.csv", "label": "y"}}))
    return folder / "table.toml"


def _accuracy(log: Path) -> float:
    return float(json.loads(log.read_text().splitlines()[-1])["accuracy"])


def _run_command(command: Sequence[str], log: Path, rounds: int, *, memory: bool = False) -> Run:
    """Stops the command after its last round."""
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def is_done(so_far: Timeline) -> bool:
            return len(so_far.lines_at) >= rounds or process.poll() is not None

        timeline = watch(log, started, is_done, memory=memory)
        process.terminate()
    if len(timeline.lines_at) < rounds:
        raise subprocess.CalledProcessError(process.returncode, command)
    return timeline, _accuracy(log)


def ours(job: Job, *, memory: bool = False) -> Run:
    with tempfile.TemporaryDirectory() as out:
        settings = [word for override in job.overrides for word in ("--set", override)]
        command = [*FEDCOUPLE, "simulate", job.source, "--out", out, *settings]
        return _run_command(command, Path(out) / "rounds.jsonl", job.rounds, memory=memory)


def stock(job: Job) -> Run:
    """`flower-superlink --simulation`, then `flwr run`."""
    config = job.config
    with Supervisor() as supervisor:
        app, log, port = supervisor.home / "app", supervisor.home / "rounds.jsonl", free_port()
        components = {"serverapp": "benchmarks.stock_app:server", "clientapp": "benchmarks.stock_app:client"}
        run_config = {"settings": config.model_dump_json(by_alias=True), "log": str(log)}
        flower = {"app": {"publisher": "benchmark", "components": components, "config": run_config}}
        connection = {"superlink": {"here": {"address": f"127.0.0.1:{port}", "insecure": True}}}
        for file, content in {
            app / "pyproject.toml": {"project": {"name": "stock", "version": "1"}, "tool": {"flwr": flower}},
            supervisor.home / "flwr" / "config.toml": connection,
        }.items():
            file.parent.mkdir()
            file.write_text(tomli_w.dumps(content))
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        variables, started = ALLOCATOR | QUIET_RAY | token | {"PYTHONPATH": str(REPOSITORY)}, time.monotonic()
        command = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
        supervisor.start("superlink", command, variables).wait_for_port(port)
        size = f"num-supernodes={config.federation.clients} client-resources-num-cpus=1"
        run = supervisor.start(
            "run", ["flwr", "run", str(app), "here", "--stream", "--federation-config", size], variables
        )

        def is_done(timeline: Timeline) -> bool:
            if len(timeline.lines_at) < job.rounds:
                run.require_running()
            return len(timeline.lines_at) >= job.rounds

        return watch(log, started, is_done), _accuracy(log)


def pfl(job: Job, python: str) -> Run:
    """With a process a core."""
    import torch

    from benchmarks.stock_app import federation, first_model, tensors

    config, schema, clients = federation(job.config.model_dump_json(by_alias=True))
    saved = {
        "model": first_model(config, schema),
        "clients": [list(client.tensors) for client in clients],
        "test": list(tensors(shared_task(config.data).test, schema).tensors),
        "rounds": job.rounds,
        "seats": config.federation.per_round,
        **config.training.model_dump(),
    }
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(saved, f"{scratch}/job")
        variables = ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo"}
        command = [
            *("env", *map("=".join, variables.items()), python, "-m", "torch.distributed.run"),
            *(f"--nproc-per-node={core_count()}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"),
            *(str(REPOSITORY / "benchmarks" / "pfl_job.py"), f"{scratch}/job", f"{scratch}/log"),
        ]
        return _run_command(command, Path(scratch) / "log", job.rounds)


def _located(job: Job, paths: Mapping[str, str], scratch: Path) -> Job | None:
    if job.source == "table":
        return replace(job, source=str(write_table(scratch)))
    if job.source in paths:
        return replace(job, changes=(f"data.path={paths[job.source]}", *job.changes))
    return job if job.source == "digits" else None


def rounds(name: str, paths: Mapping[str, str], pairs: int, pfl_python: str | None) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        if not (job := _located(JOBS[name], paths, Path(scratch))):
            return
        shared_task(job.config.data)  # decoded beforehand for every side
        rivals: dict[str, Callable[[Job], Run]] = {"stock Flower": stock}
        if pfl_python and OWN_MODEL not in job.changes:
            rivals["pfl"] = partial(pfl, python=pfl_python)
        *others, mine = zip(
            *([run(job) for run in (*rivals.values(), ours)] for _ in range(pairs)), strict=True
        )
    for rival, theirs in zip(rivals, others, strict=True):
        accuracies = (np.median([accuracy for _, accuracy in runs]) for runs in (theirs, mine))
        note = "accuracy after {} rounds: {:.3f} and {:.3f}".format(job.rounds, *accuracies)
        seconds = ([timeline.round_seconds() for timeline, _ in runs] for runs in (theirs, mine))
        yield paired(f"A round of {name}, beside {rival}", *seconds, note)
    starts = ([timeline.lines_at[0] for timeline, _ in runs] for runs in (others[0], mine))
    yield paired(f"Start to the first round of {name}, beside stock Flower", *starts)


def sweep(pairs: int) -> Iterator[Comparison]:
    def bare() -> float:
        command = [sys.executable, "-m", "benchmarks.bare_loop", str(SWEEP_SEEDS)]
        return float(subprocess.check_output(command, cwd=REPOSITORY, env=os.environ | TUNED))

    def swept() -> float:
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch) / "sweep.toml").write_text(f'base = "digits"\nseeds = {SWEEP_SEEDS}')
            started, places = time.monotonic(), ["--out", f"{scratch}/out", "--store", f"{scratch}/store"]
            subprocess.check_output([*FEDCOUPLE, "sweep", str(file), *places])
            return time.monotonic() - started

    times = zip(*((bare(), swept()) for _ in range(pairs)), strict=True)
    yield paired(f"A sweep of {SWEEP_SEEDS} digits seeds, beside a bare loop", *times)


def scale(paths: Mapping[str, str]) -> Iterator[Comparison]:
    """Here the baseline is fedcouple's own smaller run."""
    long, _ = ours(Job("digits", 1000), memory=True)
    early, late = (max(mib for lines, mib in long.memory if lines <= stop) for stop in (400, 1000))
    seconds = long.round_seconds(100, 200), long.round_seconds(900)
    yield Comparison("A round on digits: rounds 100–200, then 900–1,000", *seconds, "s", early, late)
    if job := _located(JOBS["fashion-mnist"], paths, Path()):
        tenfold = ("federation.clients=1000", "federation.per-round=100", "data.examples-per-client=600")
        (usual, _), (large, _) = (
            ours(each, memory=True) for each in (job, Job(job.source, 4, (*job.changes, *tenfold)))
        )
        seconds = usual.round_seconds() / 10, large.round_seconds() / 100
        yield Comparison(
            "An update: 10 of 100 clients, then 100 of 1,000", *seconds, "s", usual.peak_mib, large.peak_mib
        )


def help_text() -> Iterator[Comparison]:
    def timed(*command: str) -> float:
        started = time.perf_counter()
        subprocess.run([*command, "--help"], check=True, capture_output=True)
        return time.perf_counter() - started

    flwr = str(Path(sys.executable).with_name("flwr"))
    seconds = median_seconds([lambda: timed(flwr), lambda: timed(*FEDCOUPLE)], repeats=5)
    yield Comparison("--help, beside flwr's", seconds[0], seconds[1], "s")
