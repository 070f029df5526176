"""A ServerApp that knows nothing of `fedcouple server`. It waits after round N while `pause-N` exists."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import ServerApp

from fedcouple.strategies import CouplingFilter

app = ServerApp()


class Pausing(CouplingFilter):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        assert replies  # an override like this must not run for the rounds before a resume
        return super().aggregate_train(server_round, replies)


def pause(number, arrays):
    while Path(f"pause-{number}").exists():
        Path(f"paused-{number}").touch()
        time.sleep(0.05)


@app.main()
def main(grid, context):
    strategy = Pausing(min_available_nodes=8)
    first = ArrayRecord([np.zeros((10, 30)), np.zeros(10)])
    strategy.start(grid, first, context.run_config["rounds"], evaluate_fn=pause)

    names, answers = {node.node_id: node.name for node in grid.get_nodes()}, {}
    questions = [Message(RecordDict(), node, kind) for node in names for kind in ("query.secret", "query")]
    for reply in grid.send_and_receive(questions):
        answer = (
            {"error": reply.error.reason}
            if reply.has_error()
            else {**reply.content["seen"], **reply.content["settings"]}
        )
        answers.setdefault(names[reply.metadata.src_node_id], {}).update(answer)
    Path(context.run_config["out"]).write_text(json.dumps(answers))
