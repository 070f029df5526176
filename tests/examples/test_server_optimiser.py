"""The example's own ServerApp and ClientApp, in this process."""

import tomllib
from pathlib import Path

from flwr.app import Context, RecordDict
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedcouple.runs.folder import RunFolder
from tests.support import LocalGrid, seat_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "server-optimiser"


def test_it_learns_and_tensorboard_shows_each_clients_weight(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from optimiser_example import client_app, server_app

    settings = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    settings |= {"run-folder": str(tmp_path / "run"), "tensorboard-folder": str(tmp_path / "board")}

    def context(**node_config):
        return Context(1, 1, node_config, RecordDict(), settings)

    def answer(instruction):
        node = {"partition-id": seat_of(instruction), "num-partitions": 10}
        return client_app.app(instruction, context(**node))

    server_app.app(LocalGrid(answer), context())
    lines = RunFolder(tmp_path / "run").rounds()
    assert lines[-1]["accuracy"] > 0.8
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for update in lines[-1]["updates"]:
        logged = board.Scalars(f"weight/{update['client']}")[-1]
        assert (logged.step, round(logged.value - update["weight"], 6)) == (len(lines), 0)
