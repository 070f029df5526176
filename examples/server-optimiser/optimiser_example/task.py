"""The model, a skewed split of the data, and training with Adam."""

import numpy as np
import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

CONCENTRATION = 1.0  # of the Dirichlet distribution that deals out each class: lower is more skewed

_inputs, _labels = load_digits(return_X_y=True)
TRAIN_INPUTS, TEST_INPUTS, TRAIN_LABELS, TEST_LABELS = train_test_split(
    _inputs / 16, _labels, test_size=0.2, stratify=_labels, random_state=0
)
# The server keeps ten examples of each digit, which are neither a client's nor in the test set.
TRAIN_INPUTS, SERVER_INPUTS, TRAIN_LABELS, SERVER_LABELS = train_test_split(
    TRAIN_INPUTS, TRAIN_LABELS, test_size=100, stratify=TRAIN_LABELS, random_state=0
)


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def owners(clients: int) -> np.ndarray:
    """The client that holds each training example."""
    rng = np.random.default_rng(0)
    shares = rng.dirichlet([CONCENTRATION] * clients, size=10)
    return np.array([rng.choice(clients, p=shares[label]) for label in TRAIN_LABELS])


def load_data(context: Context, server_round: int) -> tuple[np.ndarray, np.ndarray]:
    """This client's share of the digits. Those with the most 1s turn malicious along the way."""
    index, count = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    owner, settings = owners(count), context.run_config
    inputs, labels = TRAIN_INPUTS[owner == index], TRAIN_LABELS[owner == index]
    most_ones = np.argsort(-np.bincount(owner[TRAIN_LABELS == 1], minlength=count))
    flipping = most_ones[: int(settings["flipping-clients"])]
    if index in flipping and server_round >= int(settings["flip-from-round"]):
        labels = np.where(labels == 1, 9, labels)
    return inputs, labels


def train(model: nn.Module, inputs: np.ndarray, labels: np.ndarray) -> float:
    """Train in place. Returns the mean loss."""
    features, targets = torch.tensor(inputs).float(), torch.tensor(labels)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for batch in torch.randperm(len(labels)).split(16):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features[batch]), targets[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return float(np.mean(losses))


@torch.no_grad()
def server_losses(model: nn.Module) -> np.ndarray:
    logits = model(torch.tensor(SERVER_INPUTS).float())
    return nn.functional.cross_entropy(logits, torch.tensor(SERVER_LABELS), reduction="none").numpy()


@torch.no_grad()
def predict(model: nn.Module, inputs: np.ndarray) -> np.ndarray:
    return model(torch.tensor(inputs).float()).argmax(dim=1).numpy()
