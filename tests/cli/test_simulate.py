"""The commands as users run them, on real Flower and Ray processes."""

import csv
import ipaddress
import json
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
from tests.cli import stranger
from tests.in_process import model_bytes, run_whole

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
ATTACKS = """
import os, pathlib, time
from fedcouple.client.attacks import Attack
HERE = pathlib.Path(__file__).parent
class Held(Attack):
    def poison_data(self, examples, rng):
        while (HERE / f"hold-{self.coalition.round}").exists():
            time.sleep(0.05)
        return examples
class Noted(Attack):
    def poison_data(self, examples, rng):
        import ray
        if ray.is_initialized():
            (HERE / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            while len(list(HERE.glob("node-*"))) < 2:  # or the first node is done before the second is warm
                time.sleep(0.05)
        return examples
class Faulty(Attack):
    def poison_data(self, examples, rng):
        raise OSError("the disk is on fire")
class Crashing(Attack):
    def poison_data(self, examples, rng):
        os._exit(1)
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


@pytest.fixture(scope="module")
def attacks(tmp_path_factory):
    (file := tmp_path_factory.mktemp("attacks") / "staged_attacks.py").write_text(ATTACKS)
    return file


def assert_closed_to_others(family):
    """Without the right to become another user, the stranger is this one without the token."""
    links = [link for process in family for link in process.net_connections()]
    addresses = {end.ip.removeprefix("::ffff:") for link in links for end in (link.laddr, link.raddr) if end}
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    ports = sorted({link.laddr.port for link in links if link.status == psutil.CONN_LISTEN})
    variables = family[0].environ()
    secrets = [variables["HOME"], *(f"/proc/{process.pid}/environ" for process in family)]
    printed = subprocess.check_output([sys.executable, stranger.__file__, json.dumps([ports, secrets])])
    answers, readable = json.loads(printed)
    assert {"PushTask", "RequestWorkerLease", "InternalKVPut", "Push"} <= {
        c.split("/")[-1] for c, _ in answers
    }
    assert [answer for answer in answers if answer[1] not in ("UNAUTHENTICATED", 401)] == []
    assert readable == []
    token, harmless = variables["RAY_AUTH_TOKEN"], ["/ray.rpc.NodeInfoGcsService/GetClusterId"]
    assert not any(token in word for process in family for word in process.cmdline())
    assert any("OK" in stranger.answers(port, harmless, token).values() for port in ports)
    return token


def test_a_run_is_closed_to_other_users_leaves_nothing_when_stopped_and_resumes(attacks, tmp_path):
    held = (f"attack.name={attacks}:Held", "attack.malicious=1", "attack.start=3", "federation.rounds=9")
    out, tokens = tmp_path / "run", set()
    lines = out / "rounds.jsonl"
    for ending, rounds, options in (
        (signal.SIGINT, 3, settings("engine.workers=1")),
        (signal.SIGKILL, 6, ["--resume"]),
    ):
        (hold := attacks.with_name(f"hold-{rounds + 1}")).touch()
        command = subprocess.Popen(
            [*FEDCOUPLE, "simulate", "digits", "--out", out, *settings(*held), *options]
        )
        try:
            wait_until(lambda rounds=rounds: lines.exists() and lines.read_bytes().count(b"\n") >= rounds)
            family = psutil.Process(command.pid).children(recursive=True)
            tokens.add(assert_closed_to_others(family))
        finally:
            command.send_signal(ending)
        assert command.wait() != 0
        assert psutil.wait_procs(family, timeout=0.1 if ending == signal.SIGINT else 20)[1] == []
        hold.unlink()
    assert len(tokens) == 2
    assert fedcouple("simulate", out / "config.toml", "--out", out, "--resume").returncode == 0
    assert model_bytes(RunFolder(out)) == model_bytes(run_whole(tmp_path / "unbroken", *held))
    assert (out / "report.html").exists()


def test_a_cell_that_raises_or_takes_its_worker_down_costs_no_other(attacks, tmp_path):
    (tmp_path / "sweep.toml").write_text(
        'base = "digits"\nsettings = { federation.rounds = 3, attack.start = 2, attack.malicious = 1 }\n'
        f'grid.attack.name = ["{attacks}:Crashing", "{attacks}:Faulty", "label-flip"]\n'
    )
    done = fedcouple("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "out")
    assert done.returncode == 1
    assert "OSError: the disk is on fire" in done.stderr
    crashed, faulty, sound = csv.DictReader((tmp_path / "out" / "cells.csv").open(encoding="utf-8-sig"))
    assert crashed["error"].startswith("Its worker stopped")
    assert faulty["error"].startswith("Every client failed in round 2")
    assert (sound["error"], RunFolder(sound["run"]).summary()["rounds"]) == ("", 3)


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


def test_an_existing_two_node_ray_cluster_trains_the_model_that_one_worker_does(attacks, tmp_path):
    noted = (f"attack.name={attacks}:Noted", "attack.malicious=0.3", "attack.start=1")
    two_cohorts = (*noted, "federation.per-round=25", "federation.rounds=3", "federation.deadline=120")
    with Supervisor() as cluster:
        port = free_port()
        nodes = cluster.start("ray", [sys.executable, "-u", "-c", TWO_NODES, str(port)], TUNED)
        wait_until(lambda: nodes.require_running() or "both are up" in nodes.log.read_text())
        options = settings(f"engine.ray-address=127.0.0.1:{port}", *two_cohorts)
        done = fedcouple("simulate", "digits", "--out", tmp_path / "run", *options)
        assert done.returncode == 0, done.stderr
        assert nodes.exit_code is None
    assert len(list(attacks.parent.glob("node-*"))) == 2
    assert model_bytes(RunFolder(tmp_path / "run")) == model_bytes(run_whole(tmp_path / "one", *two_cohorts))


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
