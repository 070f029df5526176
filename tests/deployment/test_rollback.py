"""The command that the audit prints for a deployment."""

import json
import shlex

import pytest

from fedcouple.errors import FedcoupleError
from fedcouple.launch.credentials import create_credentials
from fedcouple.launch.processes import free_port
from fedcouple.runs.folder import RunFolder
from tests.deployment.harness import fedcouple, status, verdicts

ATTACKERS = ["client-0", "client-1", "client-2"]
START, ROUNDS = 12, 18


@pytest.mark.flower
def test_the_audits_command_undoes_an_attack_that_fedavg_let_in(commands, tmp_path):
    create_credentials(tmp_path / "keys", 8, ["localhost"])
    address, attack = f"127.0.0.1:{free_port()}", ["--malicious", "--set", f"attack.start={START}"]

    def run(*server):
        clients = commands.start_clients(
            (
                ["digits", "--credentials", f"keys/client-{i}", "--server", address, *attack * (i < 3)]
                for i in range(8)
            ),
            imports="fedcouple.client.deployed sklearn.datasets",
        )
        assert [commands.start(*server).wait(), clients.wait()] == [0, 0]
        return RunFolder(tmp_path / server[-1])

    options = ("--set", "strategy.name=fedavg", "--set", f"federation.rounds={ROUNDS}", "--listen", address)
    attacked = run("fedcouple", "server", "digits", "--credentials", "keys/server", *options, "--out", "run")
    with pytest.raises(FedcoupleError, match="No client is called 'client-8'"):
        fedcouple("ban", attacked.path, "client-7", "client-8")
    with pytest.raises(FedcoupleError, match="one line"):
        fedcouple("ban", attacked.path, "client-7", "--note", "\x1b[2J")
    assert status(attacked.path)["decisions"] == []

    command = shlex.split(json.loads(fedcouple("audit", attacked.path, "--json"))["restart"])
    assert command[:2] == ["fedcouple", "server"]
    again = run(*command)
    assert [line["round"] for line in again.own_rounds()] == list(range(START, ROUNDS + 1))
    assert not any(verdicts(line).keys() & ATTACKERS for line in again.own_rounds())
    assert again.summary()["banned"] == status(again.path)["banned"] == ATTACKERS
    clean = attacked.rounds()[START - 2]["recall"][1]  # of the victim
    assert attacked.summary()["recall"][1] + 0.1 < clean <= again.summary()["recall"][1]
