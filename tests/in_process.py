"""The real ServerApp and ClientApp, joined by a grid inside the test's process."""

from fedcouple.client.app import train
from fedcouple.launch import worker
from fedcouple.runs.folder import RunFolder
from fedcouple.server.app import run_jobs
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import prepare
from tests.support import LocalGrid


def run_all(jobs, answer=lambda instruction: train(instruction, None), nodes=3):
    run_jobs(LocalGrid(answer, nodes), jobs, at_once=1)


def run_digits(out, *overrides, **start):
    run_all([prepare(checked_config("digits", overrides), out, **start)])
    return RunFolder(out)


def run_whole(out, *overrides):
    """As a Ray task runs a federation, with its clients batched."""
    worker.play(prepare(checked_config("digits", overrides), out).out)
    return RunFolder(out)


def model_bytes(folder):
    return (folder.path / "model.safetensors").read_bytes()


def without_times(lines):
    return [{key: value for key, value in line.items() if "seconds" not in key} for line in lines]
