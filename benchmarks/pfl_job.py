"""A job on pfl-research, for the Python of an environment that has `pfl` and torch.

Arguments: the job as `simulations.pfl` saves it, and the log to append to.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import nn


class Network(nn.Sequential):
    def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.train()(inputs), labels.long())

    @torch.no_grad()
    def metrics(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, Weighted]:
        return {"accuracy": Weighted(int((self.eval()(inputs).argmax(1) == labels).sum()), len(labels))}


class LoggedEvaluation(CentralEvaluationCallback):
    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        stop, metrics = super().after_central_iteration(*args, **kwargs)
        if pytorch_ops.distributed.global_rank == 0:
            scores = [value for name, value in metrics.to_simple_dict().items() if "accuracy" in name]
            with Path(sys.argv[2]).open("a") as log:
                print(json.dumps({"accuracy": scores[0] if scores else None}), file=log)
        return stop, metrics


def main() -> None:
    job = torch.load(sys.argv[1], weights_only=False)
    np.random.seed(0)
    network, users, rounds = Network(job["model"]), job["clients"], job["rounds"]
    local_sgd = functools.partial(torch.optim.SGD, momentum=job["momentum"])
    model = PyTorchModel(network, local_sgd, torch.optim.SGD(network.parameters(), lr=1.0))
    sampler = get_user_sampler("minimize_reuse", list(range(len(users))))
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, train_cohort_size=job["seats"], val_cohort_size=0),
        SimulatedBackend(FederatedDataset(lambda user: Dataset(users[user]), sampler), None),
        model,
        NNTrainHyperParams(
            local_num_epochs=job["epochs"],
            local_learning_rate=job["learning_rate"],
            local_batch_size=job["batch_size"],
        ),
        NNEvalHyperParams(local_batch_size=128),
        callbacks=[LoggedEvaluation(Dataset(job["test"]), NNEvalHyperParams(local_batch_size=128))],
    )
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()  # or Gloo's threads abort the process as it exits


if __name__ == "__main__":
    main()
