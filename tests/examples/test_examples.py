"""Each example and the package's own app, submitted with `flwr run` to a real SuperLink."""

import subprocess
from pathlib import Path

import pytest
import tomli_w

from fedcouple.launch.processes import TUNED, Supervisor, free_port, offline_environment
from fedcouple.report.audit import audit
from fedcouple.report.page import write_report
from fedcouple.runs.folder import RunFolder

pytestmark = pytest.mark.flower

EXAMPLES = Path(__file__).parents[2] / "examples"
FEDERATION = "num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus=1"


@pytest.fixture(scope="module")
def flwr_run():
    with Supervisor() as supervisor:
        port = free_port()
        command = f"flower-superlink --insecure --simulation --host 127.0.0.1 --port {port}".split()
        supervisor.start("superlink", command, TUNED | {"RAY_ADDRESS": "local"}).wait_for_port(port)
        environment = offline_environment(supervisor.home)
        connections = Path(environment["FLWR_HOME"]) / "config.toml"
        connections.parent.mkdir(exist_ok=True)
        connection = {"address": f"127.0.0.1:{port}", "insecure": True}
        connections.write_text(tomli_w.dumps({"superlink": {"default": "test", "test": connection}}))

        def run(app, run_config):
            options = ["--stream", "--federation-config", FEDERATION, "--run-config", run_config]
            done = subprocess.run(
                ["flwr", "run", app, "test", *options], env=environment, capture_output=True, text=True
            )
            return done.stdout + done.stderr

        yield run


@pytest.fixture(scope="module", params=["pytorch", "sklearn", "legacy"])
def example(request, flwr_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("example") / request.param
    log = flwr_run(EXAMPLES / request.param, f"run-folder='{out}'")
    assert out.exists(), log
    return RunFolder(out), log


def test_it_learns_in_spite_of_the_flip_and_can_be_reported_on(example):
    folder, log = example
    lines = folder.rounds()
    assert len(lines) == 20, log
    assert lines[-1]["accuracy"] > 0.85
    assert "pulls class 1 toward class 9" in log
    assert "Verdicts" in write_report([folder.path]).read_text("utf-8")


def test_the_two_flipping_clients_are_named_and_nobody_else(example):
    folder, _ = example
    (attack,) = audit(folder).attacks
    assert (attack.flip, attack.since, len(attack.clients)) == ((1, 9), 8, 2)
    banned = {u["client"] for line in folder.rounds() for u in line["updates"] if u["verdict"] == "banned"}
    assert banned <= set(attack.clients)


def test_the_packages_own_app_ends_with_a_report(flwr_run, tmp_path):
    settings = "federation.clients=10;federation.rounds=2;attack.malicious=0;attack.start=1"
    log = flwr_run(EXAMPLES.parent, f"out='{tmp_path / 'run'}' set='{settings}'")
    assert (tmp_path / "run" / "report.html").is_file(), log
