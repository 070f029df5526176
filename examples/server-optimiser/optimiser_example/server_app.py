"""Flower's FedAdam behind CouplingFilter, with examples on the server and verdicts in TensorBoard."""

from functools import partial

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam
from sklearn.metrics import accuracy_score, recall_score
from torch.utils.tensorboard import SummaryWriter

from fedcouple.strategies import CouplingFilter, Verdict
from optimiser_example import task

app = ServerApp()


def model_of(arrays: ArrayRecord) -> task.Net:
    model = task.Net()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    predictions = task.predict(model_of(arrays), task.TEST_INPUTS)
    recall = recall_score(task.TEST_LABELS, predictions, average=None).tolist()
    return MetricRecord({"accuracy": accuracy_score(task.TEST_LABELS, predictions), "recall": recall})


def log_verdict(board: SummaryWriter, server_round: int, verdict: Verdict) -> None:
    board.add_scalar(f"weight/{verdict.client}", verdict.weight, server_round)
    if verdict.reason:
        board.add_text(f"verdicts/{verdict.client}", f"{verdict.outcome}: {verdict.reason}", server_round)


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    settings = context.run_config
    optimiser = FedAdam(eta=0.05, fraction_evaluate=0.0, min_train_nodes=10, min_available_nodes=10)
    with SummaryWriter(settings["tensorboard-folder"] or None) as board:
        strategy = CouplingFilter(
            aggregator=optimiser,
            validate=lambda arrays: task.server_losses(model_of(arrays)),
            on_verdict=partial(log_verdict, board),
            run_folder=settings["run-folder"] or None,
        )
        strategy.start(
            grid,
            initial_arrays=ArrayRecord(task.Net().state_dict()),
            num_rounds=int(settings["num-server-rounds"]),
            evaluate_fn=evaluate,
        )
    print("Banned:", strategy.banned)
