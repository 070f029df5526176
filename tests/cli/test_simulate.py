"""The commands as users run them, on real Flower and Ray processes."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tomli_w

from fedcouple.launch.processes import TUNED, Supervisor, free_port, offline_environment
from fedcouple.runs.folder import RunFolder
from tests.in_process import model_bytes

pytestmark = pytest.mark.flower

REPOSITORY = Path(__file__).parents[2]
FEDCOUPLE = [sys.executable, "-m", "fedcouple"]
# `ray start --address` refuses to join while Ray is held to loopback.
TWO_NODES = """
import sys, time
from ray.cluster_utils import Cluster
cluster = Cluster()
cluster.add_node(num_cpus=1, gcs_server_port=int(sys.argv[1]), include_dashboard=False)
cluster.add_node(num_cpus=1)
print("both are up")
time.sleep(600)
"""


def fedcouple(*arguments, **variables):
    command = [*FEDCOUPLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def settings(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    long_tmpdir = tmp_path_factory.mktemp("as-long-as-that-of-a-mac")
    done = fedcouple("demo", "--out", out, TMPDIR=str(long_tmpdir))
    assert done.returncode == 0, done.stderr
    return out, done.stdout


def test_the_demo_shows_the_attack_and_the_defence(demo):
    out, printed = demo
    clean, attacked, defended = (RunFolder(out / name) for name in ("no-attack", "attacked", "defended"))
    assert attacked.summary()["recall"][1] < clean.summary()["recall"][1] - 0.25
    assert defended.summary()["recall"][1] >= clean.summary()["recall"][1] - 0.05
    assert set(defended.summary()["banned"]) <= set(defended.about["truth"]["malicious"])
    assert f"Banned for flipping class 1 to class 9: {defended.summary()['banned'][0]}" in printed
    assert (out / "report.html").exists()


def test_interrupted_and_killed_runs_leave_nothing_behind_and_resume_to_the_same_model(demo, tmp_path):
    lines = tmp_path / "rounds.jsonl"
    for ending, rounds, options in (
        (signal.SIGINT, 10, settings("engine.workers=1")),
        (signal.SIGKILL, 25, ["--resume"]),
    ):
        command = subprocess.Popen([*FEDCOUPLE, "simulate", "digits", "--out", tmp_path, *options])
        wait_until(lambda rounds=rounds: lines.exists() and lines.read_bytes().count(b"\n") >= rounds)
        family = psutil.Process(command.pid).children(recursive=True)
        addresses = set()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {
                    end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end
                }
        command.send_signal(ending)
        assert command.wait() != 0
        assert psutil.wait_procs(family, timeout=0.1 if ending == signal.SIGINT else 20)[1] == []
        assert len(family) > 5
        assert addresses
        assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert fedcouple("simulate", tmp_path / "config.toml", "--out", tmp_path, "--resume").returncode == 0
    assert model_bytes(RunFolder(tmp_path)) == model_bytes(RunFolder(demo[0] / "defended"))
    assert (tmp_path / "report.html").exists()


def test_a_failed_run_exits_non_zero_with_its_cause(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "from fedcouple.client.attacks import Attack\n"
        "class Faulty(Attack):\n"
        "    def poison_data(self, examples, rng):\n"
        "        raise OSError('the disk is on fire')\n"
    )
    faulty = settings(f"attack.name={tmp_path}/faulty.py:Faulty", "attack.malicious=1", "attack.start=2")
    done = fedcouple("simulate", "digits", "--out", tmp_path / "run", *faulty)
    assert done.returncode == 1
    assert "the disk is on fire" in done.stderr


def test_rays_own_error_is_shown_and_recorded(tmp_path):
    done = fedcouple("simulate", "digits", "--out", tmp_path, RAY_OVERRIDE_RESOURCES="{")
    summary = RunFolder(tmp_path).summary()
    assert (done.returncode, summary["status"]) == (1, "failed")
    assert summary["error"].startswith("The Ray engine stopped")
    assert "json.decoder.JSONDecodeError" in summary["error"]
    assert summary["error"] in done.stderr


def test_bad_settings_start_nothing(tmp_path):
    done = fedcouple(
        "simulate", "digits", "--out", tmp_path / "run", *settings("seed=-1", "attack.source=cat")
    )
    assert (done.returncode, done.stderr.count("\n  - "), list(tmp_path.iterdir())) == (1, 2, [])


def test_flwr_run_works_from_the_clone(demo, tmp_path):
    with Supervisor() as supervisor:
        port = free_port()
        (supervisor.home / "flwr").mkdir()
        connection = {
            "superlink": {"default": "here", "here": {"address": f"127.0.0.1:{port}", "insecure": True}}
        }
        (supervisor.home / "flwr" / "config.toml").write_text(tomli_w.dumps(connection))
        superlink = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
        supervisor.start("superlink", superlink, TUNED).wait_for_port(port)
        command = [
            "flwr",
            "run",
            ".",
            "--stream",
            "-c",
            f"out='{tmp_path}' set='federation.rounds=3; seed=0'",
        ]
        subprocess.run(command, cwd=REPOSITORY, env=offline_environment(supervisor.home), check=True)
    assert RunFolder(tmp_path).summary()["recall"] == RunFolder(demo[0] / "defended").rounds()[2]["recall"]
    assert (tmp_path / "report.html").is_file()


def test_an_existing_two_node_ray_cluster_does_the_training(demo, tmp_path):
    (tmp_path / "noted.py").write_text(
        "import pathlib, ray\n"
        "from fedcouple.client.attacks import Attack\n"
        "class Noted(Attack):\n"
        "    def poison_data(self, examples, rng):\n"
        "        node = ray.get_runtime_context().get_node_id()\n"
        "        pathlib.Path(__file__).with_name('node-' + node).touch()\n"
        "        return examples\n"
    )
    with Supervisor() as cluster:
        port = free_port()
        nodes = cluster.start("ray", [sys.executable, "-u", "-c", TWO_NODES, str(port)], TUNED)
        wait_until(lambda: nodes.require_running() or "both are up" in nodes.log.read_text())
        noted = (f"attack.name={tmp_path}/noted.py:Noted", "attack.malicious=1", "attack.start=1")
        options = settings(f"engine.ray-address=127.0.0.1:{port}", "federation.rounds=3", *noted)
        done = fedcouple("simulate", "digits", "--out", tmp_path / "run", *options)
        assert done.returncode == 0, done.stderr
        assert nodes.exit_code is None
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert (
        RunFolder(tmp_path / "run").summary()["recall"]
        == RunFolder(demo[0] / "defended").rounds()[2]["recall"]
    )


@pytest.mark.fashion
@pytest.mark.skipif("FEDCOUPLE_FASHION_MNIST" not in os.environ, reason="needs Fashion-MNIST")
def test_a_short_sweep_of_the_papers_attack_on_fashion_mnist(tmp_path):
    (tmp_path / "sweep.toml").write_text(
        'base = "fashion-mnist"\nprefix-strategy = "fedavg"\nevaluate-every-round = false\n'
        "settings = { federation.rounds = 16, attack.start = 11 }\n"
        'grid.strategy.name = ["fedavg", "coupling-filter"]\n'
    )
    data = f"fashion-mnist={os.environ['FEDCOUPLE_FASHION_MNIST']}"
    done = fedcouple("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "out", "--data", data)
    assert "22 rounds to run, of 32" in done.stdout, done.stderr
    rows = (tmp_path / "out" / "cells.csv").read_text().splitlines()[1:]
    attacked, defended = (RunFolder(row.split(",")[-1]).summary() for row in rows)
    assert attacked["recall"][1] < 0.7 < 0.94 < defended["recall"][1]
    assert defended["accuracy"] > 0.85
    assert defended["detection"]["poisoned_dropped"] == defended["detection"]["poisoned_updates"]
    assert defended["detection"]["honest_banned"] == 0
