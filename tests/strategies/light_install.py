"""Run by `make test-drop-in`, in an environment that holds only the drop-in."""

import tempfile
from importlib.util import find_spec

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvgM
from flwr.supercore.task_identity import TaskIdentity

from fedcouple.strategies import CouplingFilter, DPFedAvg, Krum, legacy

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def model(value):
    return ArrayRecord({"out.weight": Array(np.full((3, 5), value))})


class Grid:
    """Seven nodes answer with ones, and one with NaN."""

    def get_node_ids(self):
        return list(range(2, 10))

    def send_and_receive(self, messages, timeout):
        return [self._reply(message) for message in messages]

    def _reply(self, message):
        arrays = model(np.nan if message.metadata.dst_node_id == 2 else 1.0)
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)


assert not find_spec("torch") and not find_spec("ray")
assert legacy.CouplingFilter().banned == {}
for aggregator in (None, FedAvgM(), Krum(), DPFedAvg(1e-5, 10.0)):
    with tempfile.TemporaryDirectory() as folder:
        result = CouplingFilter(aggregator=aggregator, run_folder=folder).start(Grid(), model(0.5), 1)
        np.testing.assert_allclose(result.arrays["out.weight"].numpy(), 1, atol=0.01)
