"""An ordinary server on `flwr.server.strategy`, with CouplingFilter where FedAvg was."""

from flwr.app import Context
from flwr.common import NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp
from sklearn.metrics import accuracy_score, log_loss

from fedcouple.strategies.legacy import CouplingFilter
from legacy_example import task


def evaluate(server_round: int, parameters: NDArrays, config: dict[str, Scalar]) -> tuple[float, dict]:
    probabilities = task.probabilities(parameters, task.TEST_INPUTS)
    accuracy = accuracy_score(task.TEST_LABELS, probabilities.argmax(axis=1))
    return log_loss(task.TEST_LABELS, probabilities), {"accuracy": accuracy}


def server_fn(context: Context) -> ServerAppComponents:
    strategy = CouplingFilter(
        fraction_evaluate=0.0,
        min_available_clients=10,
        initial_parameters=ndarrays_to_parameters(task.initial_parameters()),
        on_fit_config_fn=lambda server_round: {"server-round": server_round},
        evaluate_fn=evaluate,
        run_folder=context.run_config["run-folder"] or None,
    )
    rounds = int(context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))


app = ServerApp(server_fn=server_fn)
