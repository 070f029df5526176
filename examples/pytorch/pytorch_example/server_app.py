"""An ordinary Flower server, with CouplingFilter where FedAvg was."""

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from sklearn.metrics import accuracy_score, recall_score

from fedcouple.strategies import CouplingFilter
from pytorch_example import task

app = ServerApp()


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = task.Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    predictions = task.predict(model, task.TEST_INPUTS)
    recall = recall_score(task.TEST_LABELS, predictions, average=None).tolist()
    return MetricRecord({"accuracy": accuracy_score(task.TEST_LABELS, predictions), "recall": recall})


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    strategy = CouplingFilter(
        fraction_evaluate=0.0, min_available_nodes=10, run_folder=context.run_config["run-folder"] or None
    )
    strategy.start(
        grid,
        initial_arrays=ArrayRecord(task.Net().state_dict()),
        num_rounds=int(context.run_config["num-server-rounds"]),
        evaluate_fn=evaluate,
    )
    print("Banned:", strategy.banned)
