"""Faults in real processes. Starting a federation is slow, so each test takes one through several."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from fedcouple.launch.credentials import create_credentials
from fedcouple.launch.processes import free_port
from fedcouple.runs.folder import RunFolder
from tests.deployment.harness import rounds_of, verdicts, wait_for_round, wait_until

pytestmark = pytest.mark.flower

DEADLINE = 8  # seconds: an honest round must fit in it while other tests share the cores
ENDLESS = 100_000
MALICIOUS = ("--malicious", "--set", "attack.start=1")
FLIP = ("--malicious", "--set", "attack.start=7")
STALL = (*MALICIOUS, "--set", f"attack.name={Path(__file__).with_name('stall.py')}:Stall")


class Federation:
    def __init__(self, commands, clients, run, network=None):
        self.commands, self.run = commands, run
        self.keys = commands.folder / "keys"
        self.credentials = create_credentials(self.keys, clients, ["server"])
        self.on = network.on if network else lambda _: []
        self.address = f"{'server' if network else '127.0.0.1'}:{free_port()}"

    def server(self, *options, rounds=ENDLESS):
        return self.commands.start(
            *(*self.on("server"), "fedcouple", "server", "digits", "--credentials", self.keys / "server"),
            *("--listen", self.address, "--out", self.run, *options),
            *("--set", f"federation.rounds={rounds}", "--set", f"federation.deadline={DEADLINE}"),
        )

    def client(self, index, *options):
        name = f"client-{index}"
        return self.commands.start(
            *(*self.on(name), "fedcouple", "client", "digits", "--credentials", self.keys / name),
            *("--server", self.address, *options),
        )

    def wait_for_updates_from(self, *indices, without=None):
        """A round that got these clients' updates and, if one is named, closed without another's."""

        def fits(by_client):
            judged = all(by_client.get(f"client-{index}", "rejected") != "rejected" for index in indices)
            return judged and (without is None or by_client.get(f"client-{without}") == "rejected")

        return wait_for_round(self.run, fits)


def test_clients_and_the_server_fail_and_come_back(commands, tmp_path):
    federation = Federation(commands, 5, run := tmp_path / "run")
    clients = [federation.client(0, *STALL)]
    clients[0].wait_for("Waiting for the server")
    server = federation.server()
    clients += [
        *(federation.client(index) for index in (1, 2)),
        *(federation.client(i, *FLIP) for i in (3, 4)),
    ]
    for name in ("client-3", "client-4"):
        wait_until(lambda name=name: any(verdicts(line).get(name) == "banned" for line in rounds_of(run)))

    # Slow: the round closes at its deadline, later ones do not wait, and the late reply does no harm.
    (tmp_path / "stall").touch()
    assert DEADLINE - 1 < federation.wait_for_updates_from(1, without=0)["seconds"] < 3 * DEADLINE
    assert "client-0" not in verdicts(federation.wait_for_updates_from(1))
    (tmp_path / "stall").unlink()
    federation.wait_for_updates_from(0, 1)

    # Hung, with its connections open.
    with clients[1].frozen():
        federation.wait_for_updates_from(0, without=1)
    federation.wait_for_updates_from(0, 1)

    # Killed in mid-round and restarted. The banned client reconnects too.
    (tmp_path / "stalled").unlink()
    (tmp_path / "stall").touch()
    wait_until((tmp_path / "stalled").exists)
    clients[0].process.kill()
    federation.wait_for_updates_from(1, without=0)
    clients[4].end(signal.SIGTERM)
    clients[0], clients[4] = federation.client(0), federation.client(4, *FLIP)
    clients[4].wait_for("Connected")
    federation.wait_for_updates_from(0, 1)

    # The server is killed. The same client processes finish the run with its successor.
    server.end(signal.SIGKILL)
    before = rounds_of(run)
    assert "rejected" not in verdicts(before[-1]).values()  # the round in flight is not recorded
    server = federation.server("--resume", rounds=len(before) + 3)
    assert [command.wait() for command in (server, *clients)] == [0] * 6
    after = rounds_of(run)
    assert after[: len(before) - 1] == before[:-1]
    assert [line["round"] for line in after] == list(range(1, len(before) + 4))
    assert sorted(verdicts(after[-1])) == ["client-0", "client-1", "client-2"]
    assert json.loads((run / "summary.json").read_text())["banned"] == ["client-3", "client-4"]


@pytest.fixture
def small_disk(network, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_partition_heals_and_a_full_disk_costs_no_checkpoint(network, small_disk, commands):
    federation = Federation(commands, 2, run := small_disk / "run", network)
    server, _, second = federation.server(), federation.client(0), federation.client(1)
    federation.wait_for_updates_from(0, 1)

    network.cut_off("client-1")
    federation.wait_for_updates_from(0, without=1)
    network.connect("client-1")
    federation.wait_for_updates_from(0, 1)

    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(32 << 20))
    assert server.wait() == 1
    assert "No space left on device" in server.output
    assert "Traceback" not in server.output
    assert RunFolder(run).checkpoint().round >= len(rounds_of(run)) - 1

    (small_disk / "ballast").unlink()
    federation.credentials.revoke("client-1")
    server = federation.server("--resume")
    federation.wait_for_updates_from(0)
    assert second.wait() == 1
    assert "revoked" in second.output
    server.end(signal.SIGTERM)
    assert server.wait() != 0
    assert "rejected" not in verdicts(rounds_of(run)[-1]).values()
    assert "Traceback" not in server.output
