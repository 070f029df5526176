"""Measures a deployment on loopback, with TLS and a key for each client. Leave the machine idle.

python benchmarks/deployment.py rounds    the same apps on stock Flower's SuperLink and SuperNodes, and here
python benchmarks/deployment.py update    the server's CPU time for an update of 10 million values
python benchmarks/deployment.py seats     the server's time and memory with 10 and with 100 clients

`update` needs only the commands, so with another version on PYTHONPATH it measures that one.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import tomli_w

from fedcouple.launch.credentials import ClientCredentials, create_credentials
from fedcouple.launch.offline import OFFLINE
from fedcouple.launch.processes import TUNED, Child, Supervisor, free_port

HERE = Path(__file__).absolute().parent
PATHS = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))}
FEDCOUPLE = [sys.executable, "-P", "-m", "fedcouple"]


class Row(NamedTuple):
    median_seconds: float  # of a round, without the first
    fastest_seconds: float
    slowest_seconds: float
    accuracy: float | None


@dataclass
class Bench:
    """Credentials and an address, for processes that end with the block."""

    supervisor: Supervisor
    clients: int

    def __post_init__(self) -> None:
        self.home, self.port = self.supervisor.home, free_port()
        self.address, self.keys = f"127.0.0.1:{self.port}", self.home / "keys"
        self.credentials = create_credentials(self.keys, self.clients, ["localhost"])
        self.names = [f"client-{index}" for index in range(self.clients)]

    def app(self, name: str, run_config: Mapping[str, Any]) -> Path:
        self.components = {f"{side}app": f"deployed_apps:{name}_{side}" for side in ("server", "client")}
        self.run_config = {**run_config, "out": str(self.home / "notes")}
        app = {"publisher": "benchmarks", "components": self.components, "config": self.run_config}
        project = {"project": {"name": name, "version": "1.0"}, "tool": {"flwr": {"app": app}}}
        (self.home / "pyproject.toml").write_text(tomli_w.dumps(project))
        return self.home

    def notes(self) -> list[dict[str, Any]]:
        """From the end of round 1 on: the first round includes start-up."""
        return [json.loads(line) for line in (self.home / "notes").read_text().splitlines()][1:]

    def start(self, name: str, *command: object, tuned: bool = True) -> Child:
        return self.supervisor.start(name, list(map(str, command)), (TUNED if tuned else {}) | PATHS)

    def server(self, *options: object) -> Child:
        place = ("--credentials", self.keys / "server", "--listen", self.address, "--out", self.home / "run")
        return self.start("server", *FEDCOUPLE, "server", *options, *place, tuned=False)

    def sites(self, *options: object) -> list[Child]:
        join = (*FEDCOUPLE, "client", *options, "--server", self.address, "--credentials")
        return [self.start(name, *join, self.keys / name) for name in self.names]


@contextlib.contextmanager
def _bench(clients: int) -> Iterator[Bench]:
    with Supervisor() as supervisor:
        yield Bench(supervisor, clients)


def _wait(is_done: Callable[[], bool], children: Sequence[Child], pause: float = 0.2) -> None:
    while not is_done():
        for child in children:
            if child.exit_code:
                child.require_running()
        time.sleep(pause)


def _row(seconds: Sequence[float], accuracy: float | None) -> Row:
    return Row(statistics.median(seconds), min(seconds), max(seconds), accuracy)


def _noted_row(bench: Bench) -> Row:
    notes = bench.notes()
    return _row([after["at"] - before["at"] for before, after in pairwise(notes)], notes[-1]["accuracy"])


def _on_stock_flower(name: str, run_config: Mapping[str, Any], clients: int) -> Row:
    from flwr.proto.control_pb2 import ListRunsRequest, RegisterNodeRequest, StartRunRequest
    from flwr.supercore.control import ControlHttpClient

    from fedcouple.launch.address import bypass_proxy
    from fedcouple.launch.bundle import bundle

    with _bench(clients) as bench:
        bench.app(name, run_config)
        keys = bench.credentials
        link = bench.start(
            *(
                "link",
                "flower-superlink",
                "--host",
                "127.0.0.1",
                "--port",
                bench.port,
                "--enable-supernode-auth",
            ),
            *(
                "--ssl-ca-certfile",
                keys.authority,
                "--ssl-certfile",
                keys.certificate,
                "--ssl-keyfile",
                keys.key_file,
            ),
        )
        link.wait_for_port(bench.port)
        bypass_proxy("127.0.0.1")
        control = ControlHttpClient.from_server_address(bench.address, False, keys.authority.read_bytes(), [])
        children = [link]
        for index, client in enumerate(bench.names):
            control.RegisterNode(RegisterNodeRequest(name=client, public_key=keys.enrolled()[client]))
            node = bench.start(
                *(
                    client,
                    "flower-supernode",
                    "--superlink",
                    bench.address,
                    "--host",
                    "127.0.0.1",
                    "--port",
                    free_port(),
                ),
                *("--root-certificates", keys.authority, f"--node-config=partition-id={index}"),
                *("--auth-supernode-private-key", bench.keys / client / "client.key"),
            )
            children.append(node)
        run_id = control.StartRun(StartRunRequest(fab=bundle(bench.components, bench.run_config))).run_id

        def status() -> Any:
            return control.ListRuns(ListRunsRequest(run_id=run_id)).run_dict[run_id].status

        _wait(lambda: status().status == "finished", children, pause=1)
        if status().sub_status != "completed":
            raise RuntimeError(status().details)
        return _noted_row(bench)


def _as_own_app(name: str, run_config: Mapping[str, Any], clients: int) -> Row:
    with _bench(clients) as bench:
        app = ("--app", bench.app(name, run_config))
        server = bench.server(*app)
        _wait(lambda: server.exit_code == 0, [server, *bench.sites(*app)])
        return _noted_row(bench)


def measure_deployment(clients: int = 3, rounds: int = 6) -> list[Row]:
    """Flower's FedAvg on digits: a row for stock Flower, and one for fedcouple."""
    from fedcouple.settings import load_config

    job = [f"federation.{key}={clients}" for key in ("clients", "per-round")]
    config = load_config("digits", [*job, f"federation.rounds={rounds}", "attack.malicious=0"])
    run_config = {"settings": config.model_dump_json(by_alias=True)}
    return [run("digits", run_config, clients) for run in (_on_stock_flower, _as_own_app)]


def _print_rounds(clients: int = 3, rounds: int = 6) -> None:
    print("| App | Stock Flower (s) | fedcouple (s) | Ratio | Accuracies |\n|---|--:|--:|--:|---|")
    idle = {"clients": clients, "values": 30_000, "rounds": rounds, "filter": False}
    for name, measure in {
        "digits": lambda: measure_deployment(clients, rounds),
        "No training": lambda: [run("noise", idle, clients) for run in (_on_stock_flower, _as_own_app)],
    }.items():
        stock, ours = rows = measure()
        times = " | ".join("{:.3g} ({:.3g} to {:.3g})".format(*row) for row in rows)
        ratio = stock.median_seconds / ours.median_seconds
        print(f"| {name} | {times} | {ratio:.0f}× | {stock.accuracy}, {ours.accuracy} |", flush=True)


def _server_processes() -> list[psutil.Process]:
    """The server and all that it has started, without the process that writes report.html."""
    (tether,) = [p for p in psutil.Process().children() if "--listen" in p.cmdline()]
    found = []
    for process in tether.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("report" not in process.cmdline())
    return found


def _print_update(clients: int = 4, rounds: int = 6) -> None:
    settings = [
        f"model.name={HERE / 'wide_model.py'}:wide",
        "data.examples-per-client=10",
        "attack.malicious=0",
    ]
    options = ["digits", *(f"--set={setting}" for setting in settings)]
    with _bench(clients) as bench:
        endless = ("--set=federation.rounds=1000", "--set=federation.evaluate-from=1000")
        children, lines, used = (
            [bench.server(*options, *endless), *bench.sites(*options)],
            bench.home / "run/rounds.jsonl",
            [],
        )
        for number in (2, 2 + rounds):
            _wait(lambda n=number: lines.exists() and lines.read_bytes().count(b"\n") >= n, children, 0.02)
            used.append(sum(sum(process.cpu_times()[:2]) for process in _server_processes()))
        mib = sum(process.memory_info().rss for process in _server_processes()) / 2**20
    print(f"{(used[1] - used[0]) / (rounds * clients):.3f} CPU-seconds an update; {mib:,.0f} MiB resident.")


def _light_clients(bench: Bench, app: Path) -> None:
    """Every client in this process, each on a thread with its own key and connections."""
    from fedcouple.launch.address import Address
    from fedcouple.launch.client import AppSite, take_part
    from fedcouple.launch.flower_app import FlowerApp

    def join(name: str) -> None:
        site, credentials = AppSite(FlowerApp(app), {}, id), ClientCredentials(bench.keys / name)
        take_part(site, credentials, Address.parse(bench.address), id, patience=60)

    with ThreadPoolExecutor(bench.clients) as threads:
        list(threads.map(join, bench.names))


def _print_seats(rounds: int = 6) -> None:
    sys.path.insert(0, str(HERE))
    print("| Values | Clients | Round (s) | Server CPU a seat (ms) | Peak MiB |\n|--:|--:|--:|--:|--:|")
    for values, clients in ((30_000, 10), (30_000, 100), (1_000_000, 10), (1_000_000, 100)):
        with _bench(clients) as bench:
            app = bench.app("noise", {"clients": clients, "values": values, "rounds": rounds, "filter": True})
            server = bench.server("--app", app)
            _light_clients(bench, app)
            _wait(lambda server=server: server.exit_code == 0, [server])
            notes, updates = bench.notes(), (bench.home / "run/rounds.jsonl").read_text()
            if '"rejected"' in updates:
                raise RuntimeError("Some updates did not arrive.")
            cpu = 1000 * (notes[-1]["cpu"] - notes[0]["cpu"]) / (len(notes) - 1) / clients
            seconds = _noted_row(bench).median_seconds
            print(
                f"| {values:,} | {clients} | {seconds:.2f} | {cpu:.1f} | {notes[-1]['mib']:,.0f} |",
                flush=True,
            )


def main() -> None:
    os.environ.update(OFFLINE)
    parts = {"rounds": _print_rounds, "update": _print_update, "seats": _print_seats}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=6, help="at least 2: the first is not counted")
    arguments = parser.parse_args()
    parts[arguments.part](rounds=arguments.rounds)


if __name__ == "__main__":
    main()
