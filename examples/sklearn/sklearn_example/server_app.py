"""An ordinary Flower server, with CouplingFilter where FedAvg was."""

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from sklearn.metrics import accuracy_score, recall_score

from fedcouple.strategies import CouplingFilter
from sklearn_example import task

app = ServerApp()


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    predictions = task.model_with(arrays.to_numpy_ndarrays()).predict(task.TEST_INPUTS)
    recall = recall_score(task.TEST_LABELS, predictions, average=None).tolist()
    return MetricRecord({"accuracy": accuracy_score(task.TEST_LABELS, predictions), "recall": recall})


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = CouplingFilter(
        fraction_evaluate=0.0, min_available_nodes=10, run_folder=context.run_config["run-folder"] or None
    )
    strategy.start(
        grid,
        initial_arrays=ArrayRecord(task.initial_parameters()),
        num_rounds=int(context.run_config["num-server-rounds"]),
        evaluate_fn=evaluate,
    )
    print("Banned:", strategy.banned)
