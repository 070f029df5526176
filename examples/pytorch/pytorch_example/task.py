"""The model, the data and how to train."""

import numpy as np
import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

_inputs, _labels = load_digits(return_X_y=True)
TRAIN_INPUTS, TEST_INPUTS, TRAIN_LABELS, TEST_LABELS = train_test_split(
    _inputs / 16, _labels, test_size=0.2, stratify=_labels, random_state=0
)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, padding=1)
        self.fc1 = nn.Linear(8 * 4 * 4, 32)
        self.fc2 = nn.Linear(32, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = torch.max_pool2d(self.conv(pixels.view(-1, 1, 8, 8)).relu(), 2)
        return self.fc2(self.fc1(features.flatten(1)).relu())


def load_data(context: Context, server_round: int) -> tuple[np.ndarray, np.ndarray]:
    """This client's share of the digits. The first few clients turn malicious along the way."""
    index, count = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    inputs, labels = TRAIN_INPUTS[index::count], TRAIN_LABELS[index::count]
    settings = context.run_config
    if index < int(settings["flipping-clients"]) and server_round >= int(settings["flip-from-round"]):
        labels = np.where(labels == 1, 9, labels)
    return inputs, labels


def train(model: nn.Module, inputs: np.ndarray, labels: np.ndarray) -> float:
    """Train in place. Returns the mean loss."""
    examples = TensorDataset(torch.tensor(inputs).float(), torch.tensor(labels))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for _ in range(3):
        for batch, targets in DataLoader(examples, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(batch), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return float(np.mean(losses))


@torch.no_grad()
def predict(model: nn.Module, inputs: np.ndarray) -> np.ndarray:
    return model(torch.tensor(inputs).float()).argmax(dim=1).numpy()
