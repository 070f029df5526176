"""An ordinary NumPyClient. It knows nothing of fedcouple."""

from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar

from legacy_example import task


class DigitsClient(NumPyClient):
    def __init__(self, context: Context) -> None:
        self.node = context

    def fit(self, parameters: NDArrays, config: dict[str, Scalar]) -> tuple[NDArrays, int, dict[str, Scalar]]:
        inputs, labels = task.load_data(self.node, int(config["server-round"]))
        return task.train(parameters, inputs, labels), len(labels), {}


def client_fn(context: Context) -> Client:
    return DigitsClient(context).to_client()


app = ClientApp(client_fn=client_fn)
