"""A user's own app through `server --app` and `client --app`, and an operator at work on it."""

import json
import shlex
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from flwr.supercore.task_identity import TaskIdentity
from typer.testing import CliRunner

from fedcouple.cli.main import app
from fedcouple.errors import FedcoupleError
from fedcouple.launch.credentials import create_credentials
from fedcouple.launch.processes import Supervisor, free_port
from fedcouple.runs.folder import RunFolder
from tests.deployment.harness import fedcouple, rounds_of, status, verdicts, wait_until

APP = Path(__file__).with_name("app")
FLIPPERS = ["client-0", "client-1"]


@pytest.fixture
def webhook():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.alerts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.alerts = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.flower
def test_an_app_is_operated_resumed_and_rolled_back(commands, webhook, tmp_path):
    create_credentials(tmp_path / "keys", 8, ["localhost"])
    address, run = f"127.0.0.1:{free_port()}", tmp_path / "run"
    serve = (
        "fedcouple",
        "server",
        "--app",
        APP,
        "--credentials",
        "keys/server",
        "--listen",
        address,
        "--out",
        run,
    )
    log_alerts = shlex.join(["sh", "-c", "cat >> alerts.jsonl"])
    alerts = (
        "--alert-command",
        log_alerts,
        "--alert-webhook",
        f"http://127.0.0.1:{webhook.server_port}/hook",
    )

    def start_clients():
        join = ("--app", APP, "--server", address, "--node-config")
        return commands.start_clients(
            [*join, f"flips={str(i < 2).lower()}", "--credentials", f"keys/client-{i}"] for i in range(8)
        )

    for number in (2, 18):
        (tmp_path / f"pause-{number}").touch()
    server = commands.start(
        *serve, *alerts, "--run-config", "rounds=22 flip-from=9", variables={"no_proxy": "*"}
    )
    clients = start_clients()
    wait_until((tmp_path / "paused-2").exists)
    wait_until(lambda: len(status(run)["connected"]) == 8)
    fedcouple("ban", run, "client-7", "--note", "contract <ended>")
    fedcouple("trust", run, "client-6", "--note", "our own site")
    (tmp_path / "pause-2").unlink()

    wait_until((tmp_path / "paused-18").exists)
    now = status(run)
    assert (now["status"], now["round"], now["trusted"]) == ("running", 17, ["client-6"])
    assert now["banned"] == [*FLIPPERS, "client-7"]
    assert "since round 3: banned by the operator: contract <ended>" in fedcouple("status", run)
    assert "pulls class 1 toward class 9" in now["clients"][0]["reason"]
    wait_until(
        lambda: (run / "report.html").exists() and "pulls class 1" in (run / "report.html").read_text()
    )
    events = [(alert["event"], alert["client"]) for alert in webhook.alerts]
    assert {("held", "client-0"), ("banned", "client-0"), ("banned", "client-7")} <= set(events)
    assert events.index(("held", "client-0")) < events.index(("banned", "client-0"))
    assert [
        json.loads(line) for line in (tmp_path / "alerts.jsonl").read_text().splitlines()
    ] == webhook.alerts

    # The clients outlive their server. Its successor is given neither the run config nor the decisions.
    server.end(signal.SIGKILL)
    assert (status(run)["status"], status(run)["connected"]) == ("stopped", [])
    assert "when the run is resumed" in fedcouple("pardon", run, "client-1")
    (tmp_path / "pause-18").unlink()
    assert [commands.start(*serve, "--resume").wait(), clients.wait()] == [0, 0]
    lines = rounds_of(run)
    assert [line["round"] for line in lines] == list(range(1, 23))
    assert min(line["accuracy"] for line in lines[17:]) > 0.85  # so it went on from the trained model
    assert [line["round"] for line in lines if "client-7" in verdicts(line)] == [1, 2]
    assert "client-1" not in verdicts(lines[16]) and "client-1" in verdicts(lines[17])
    assert [(line["round"], len(line["decisions"])) for line in lines if "decisions" in line] == [
        (3, 2),
        (18, 1),
    ]
    assert {"client-0", "client-7"} <= set(RunFolder(run).summary()["banned"])

    answers = json.loads((tmp_path / "answers.json").read_text())
    assert answers["client-7"] == {"error": "the client is banned by the operator"}
    assert answers["client-5"] == {
        "train": 23,
        "evaluate": 23,
        "query.secret": 1,
        "query": 1,  # round 18 was done twice
        "partition-id": 5,
        "num-partitions": 8,
        "flips": False,
        "flip-from": 9,
        "error": "the ClientApp raised KeyError",
    }
    assert "patient 7" in clients.output

    command = shlex.split(json.loads(fedcouple("audit", run, "--json"))["restart"])
    assert command[:4] == ["fedcouple", "server", "--app", str(APP)]
    assert [command.wait() for command in (commands.start(*command), start_clients())] == [0, 0]
    again = RunFolder(command[-1])
    assert [line["round"] for line in again.own_rounds()] == list(range(again.inherited_rounds + 1, 23))
    assert again.inherited_rounds < 9
    assert {client for line in again.own_rounds() for client in verdicts(line)} == {
        f"client-{i}" for i in range(2, 7)
    }


def write_app(folder, server_code, name="tried"):
    folder.mkdir()
    (folder / "pyproject.toml").write_text(
        (APP / "pyproject.toml").read_text().replace('"tried"', f'"{name}"')
    )
    (folder / "tried_server.py").write_text(server_code)
    return folder


ASKS_ONCE = """
import time
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
app = ServerApp()
@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.05)
    (reply,) = grid.send_and_receive([Message(RecordDict(), nodes[0], "query")])
    print("Settings:", sorted(reply.content["settings"].items()), flush=True)
"""


@pytest.mark.flower
def test_a_stock_supernode_can_join_an_app_without_the_filter(commands, tmp_path):
    create_credentials(keys := tmp_path / "keys", 1, ["localhost"])
    address, folder = f"127.0.0.1:{free_port()}", write_app(tmp_path / "app", ASKS_ONCE)
    options = ("--credentials", keys / "server", "--listen", address, "--run-config", "flip-from=3")
    server = commands.start("fedcouple", "server", "--app", folder, *options)
    node = ["flower-supernode", "--superlink", address, "--host", "127.0.0.1", "--port", str(free_port())]
    node += ["--root-certificates", f"{keys}/client-0/ca.crt", "--node-config", "site='north'"]
    node += ["--auth-supernode-private-key", f"{keys}/client-0/client.key"]
    with Supervisor() as supervisor:
        server.wait_for("Listening")
        supervisor.start("node", node, {"PYTHONPATH": str(APP)})
        server.wait_for("Settings: [('flip-from', 3), ('site', 'north')]")
    assert server.wait() == 0
    (run,) = (tmp_path / "runs").iterdir()
    assert status(run)["status"] == "completed"


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("import nowhere", [], "No module named 'nowhere'"),
        ("app = 3", [], "not a ServerApp"),
        ("", ["--run-config", "round=3"], "declares no round. It has: rounds"),
        ("", ["--run-config", "rounds 3"], "not a list of pairs"),
        ("", ["--run-config", "out=text"], "invalid format"),
        ("", ["--set", "seed=1"], "--set goes with a CONFIG"),
        ("", ["digits"], "either a CONFIG"),
        ("", ["--exclude", "client-9"], "No client is called 'client-9'"),
        ("", ["--alert-webhook", "localhost/hook"], "must be an http"),
        ("", ["--alert-command", "no-such-program"], "program that can be run"),
        ("", ["--from-round", "3"], "needs --from"),
        ("", ["--app", "keys"], "keys is not a Flower app"),
    ],
)
def test_a_server_refuses_before_it_makes_a_run_folder(code, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(TaskIdentity, "_run_id", TaskIdentity.run_id)  # a server sets its own
    create_credentials(tmp_path / "keys", 1, ["localhost"])
    words = ["--app", str(write_app(tmp_path / "app", code)), "--credentials", "keys/server", "--out", "run"]
    error = (
        CliRunner()
        .invoke(app, ["server", *words, "--listen", f"127.0.0.1:{free_port()}", *options])
        .exception
    )
    sys.modules.pop("tried_server", None)
    assert isinstance(error, FedcoupleError) and message in str(error)
    assert not (tmp_path / "run").exists()
