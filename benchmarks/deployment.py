"""Times a deployed round beside the same job on stock Flower, both on loopback with TLS and keys.

python benchmarks/deployment.py [--config digits] [--set KEY=VALUE]... [--clients 3] [--rounds 6]

The stock side is a SuperLink, SuperNodes and FedAvg with their defaults, and client evaluation off.
Both run the same training code on the same partitions, and score each round's model on the server.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from flwr.app import ArrayRecord, Context, Message, MetricRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

# Stock Flower imports this file for every message, so the rest is imported where it is used.
stock_client = ClientApp()
stock_server = ServerApp()


class Row(NamedTuple):
    deployment: str
    median_seconds: float  # of a round, without the first
    slowest_seconds: float
    total_seconds: float  # from the first process's start to the end of the run
    accuracy: float


@stock_client.train()
def _train(message: Message, context: Context) -> Message:
    from fedcouple.client.app import simulated_client

    client = simulated_client(str(context.run_config["settings"]), int(context.node_config["partition-id"]))
    return client.reply(message, client.config.training)


@stock_server.main()
def _serve(grid: Grid, context: Context) -> None:
    from flwr.serverapp.strategy import FedAvg

    from fedcouple.config import Config
    from fedcouple.server.evaluation import Evaluator, initial_model
    from fedcouple.tasks.loading import load_task

    config = Config.model_validate_json(str(context.run_config["settings"]))
    task, clients = load_task(config.data), config.federation.clients
    model = initial_model(config, task.schema)
    evaluator, ends = Evaluator(model, task), []

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        scores, _ = evaluator.evaluate({name: array.numpy() for name, array in arrays.items()})
        ends.append((time.monotonic(), scores["accuracy"]))
        return MetricRecord({"accuracy": scores["accuracy"]})

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=clients, min_available_nodes=clients)
    strategy.start(grid, ArrayRecord(model.state_dict()), config.federation.rounds, evaluate_fn=evaluate)
    Path(str(context.run_config["out"])).write_text(json.dumps(ends))


def _row(name: str, seconds: Sequence[float], started: float, accuracy: float) -> Row:
    return Row(name, statistics.median(seconds[1:]), max(seconds[1:]), time.monotonic() - started, accuracy)


def _stock(source: str, overrides: Sequence[str], clients: int) -> Row:
    from flwr.proto.control_pb2 import RegisterNodeRequest

    from fedcouple.launch.credentials import ClientCredentials, create_credentials
    from fedcouple.launch.node import supernode_command
    from fedcouple.launch.processes import TUNED, Supervisor, free_port
    from fedcouple.launch.server import start_superlink
    from fedcouple.launch.superlink import SuperLink
    from fedcouple.settings import load_config

    variables = TUNED | {"PYTHONPATH": str(Path(__file__).absolute().parent)}
    with Supervisor() as supervisor:
        keys, out = supervisor.home / "keys", supervisor.home / "ends.json"
        credentials = create_credentials(keys, clients, ["localhost"])
        started = time.monotonic()
        _, port = start_superlink(supervisor, credentials, variables)
        superlink, nodes = SuperLink(port, credentials.authority), []
        for index, (name, key) in enumerate(credentials.enrolled().items()):
            superlink.control.RegisterNode(RegisterNodeRequest(name=name, public_key=key))
            command = supernode_command(ClientCredentials(keys / name), f"127.0.0.1:{port}", free_port())
            nodes.append(supervisor.start(name, [*command, f"--node-config=partition-id={index}"], variables))
        settings = load_config(source, overrides).model_dump_json(by_alias=True)
        apps = {"serverapp": "deployment:stock_server", "clientapp": "deployment:stock_client"}
        run_id = superlink.start_run({"settings": settings, "out": str(out)}, components=apps)
        while not superlink.has_finished(run_id):
            for node in nodes:
                node.require_running()
            time.sleep(0.5)
        ends = json.loads(out.read_text())
        seconds = [after[0] - before[0] for before, after in pairwise(ends)]
        return _row("stock Flower", seconds, started, ends[-1][1])


def _fedcouple(source: str, overrides: Sequence[str], clients: int) -> Row:
    from fedcouple.launch.credentials import create_credentials
    from fedcouple.launch.processes import Supervisor, free_port
    from fedcouple.runs.folder import RunFolder

    def command(role: str, name: str, *options: str) -> list[str]:
        settings = [f"--set={override}" for override in overrides]
        program = [sys.executable, "-m", "fedcouple"]
        return [*program, role, source, f"--credentials={keys / name}", *options, *settings]

    with Supervisor() as supervisor:
        keys, out, address = supervisor.home / "keys", supervisor.home / "run", f"127.0.0.1:{free_port()}"
        names = create_credentials(keys, clients, ["localhost"]).enrolled()
        started = time.monotonic()
        server = supervisor.start(
            "server", command("server", "server", f"--listen={address}", f"--out={out}")
        )
        nodes = [
            supervisor.start(name, command("client", name, f"--server={address}", f"--partition={index}"))
            for index, name in enumerate(names)
        ]
        while server.exit_code != 0:
            for child in (server, *nodes):
                if child.exit_code:
                    child.require_running()
            time.sleep(0.1)
        lines = RunFolder(out).rounds()
        return _row("fedcouple", [line["seconds"] for line in lines], started, lines[-1]["accuracy"])


def measure_deployment(
    source: str = "digits", overrides: Sequence[str] = (), clients: int = 3, rounds: int = 6
) -> list[Row]:
    """A row for stock Flower and one for fedcouple. Every client trains in every round."""
    job = [f"federation.{key}={clients}" for key in ("clients", "per-round")]
    job += [f"federation.rounds={rounds}", "attack.malicious=0", *overrides]
    return [_stock(source, job, clients), _fedcouple(source, job, clients)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="digits")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--clients", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=6, help="at least 2: the first is not counted")
    arguments = parser.parse_args()
    stock, ours = measure_deployment(arguments.config, arguments.set, arguments.clients, arguments.rounds)
    print("| Deployment | Median round (s) | Slowest round (s) | Whole run (s) | Accuracy |")
    print("|---|---|---|---|---|")
    for row in (stock, ours):
        print("| {} | {:.2f} | {:.2f} | {:.1f} | {:.4f} |".format(*row))
    print(f"\nA round is {stock.median_seconds / ours.median_seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
