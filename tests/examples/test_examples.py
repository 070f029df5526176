"""Each example through `fedcouple server --app`, and one with `flwr run` on a stock SuperLink too."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import tomli_w

from fedcouple.launch.credentials import create_credentials
from fedcouple.launch.processes import TUNED, Supervisor, free_port, offline_environment
from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from tests.deployment.harness import Commands

pytestmark = pytest.mark.flower

EXAMPLES = Path(__file__).parents[2] / "examples"
APPS = sorted(file.parent.name for file in EXAMPLES.glob("*/pyproject.toml"))
# What the clients of each would all import.
LIBRARIES = {"pytorch": "torch torch._dynamo", "server-optimiser": "torch torch._dynamo"}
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


@pytest.mark.parametrize("name", APPS)
def test_deployed_it_learns_in_spite_of_the_flip_and_names_the_flippers(name, tmp_path):
    create_credentials(tmp_path / "keys", 10, ["localhost"])
    app, address = ("--app", EXAMPLES / name), f"127.0.0.1:{free_port()}"
    with contextlib.closing(Commands(tmp_path)) as commands:
        options = ("--credentials", "keys/server", "--listen", address, "--run-config", "run-folder='run'")
        server = commands.start("fedcouple", "server", *app, *options)
        clients = commands.start_clients(
            ([*app, "--credentials", f"keys/client-{index}", "--server", address] for index in range(10)),
            imports=f"sklearn.datasets sklearn.linear_model {LIBRARIES.get(name, '')}",
        )
        assert [server.wait(), clients.wait()] == [0, 0]
    folder = RunFolder(tmp_path / "run")
    assert (folder.summary()["rounds"], len(folder.rounds())) == (20, 20)
    assert folder.summary()["accuracy"] > 0.85
    assert "Verdicts" in (folder.path / "report.html").read_text("utf-8")
    found, skewed = audit(folder), name == "server-optimiser"
    flippers = {"client-0", "client-6" if skewed else "client-1"}  # there, the two with the most 1s
    assert set(folder.summary()["banned"]) <= flippers == {*found.clients, *found.doubts}
    if not skewed:
        assert "pulls class 1 toward class 9" in server.output
    if name == "sklearn":  # one step a round shows a flip too faintly to accuse only two sites
        assert {u["client"] for u in folder.rounds()[-1]["updates"] if not u["weight"]} == flippers
    elif not skewed:  # where sites differ this much, two of them can be doubted but not accused
        (attack,) = found.attacks
        assert (attack.flip, attack.since, set(attack.clients)) == ((1, 9), 8, flippers)


def test_on_stock_flower_the_two_flipping_clients_are_named_and_nobody_else(flwr_run, tmp_path):
    log = flwr_run(EXAMPLES / "legacy", f"run-folder='{tmp_path / 'run'}'")
    assert (tmp_path / "run").exists(), log
    lines = (folder := RunFolder(tmp_path / "run")).rounds()
    assert len(lines) == 20, log
    assert lines[-1]["accuracy"] > 0.85
    (attack,) = audit(folder).attacks
    assert (attack.flip, attack.since, len(attack.clients)) == ((1, 9), 8, 2)
    banned = {u["client"] for line in lines for u in line["updates"] if u["verdict"] == "banned"}
    assert banned <= set(attack.clients)
