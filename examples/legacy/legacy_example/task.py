"""The data, and a softmax classifier in NumPy whose kernel is laid out as Keras's are."""

import numpy as np
from flwr.app import Context
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

_inputs, _labels = load_digits(return_X_y=True)
TRAIN_INPUTS, TEST_INPUTS, TRAIN_LABELS, TEST_LABELS = train_test_split(
    _inputs / 16, _labels, test_size=0.2, stratify=_labels, random_state=0
)


def initial_parameters() -> list[np.ndarray]:
    return [np.zeros((64, 10)), np.zeros(10)]


def probabilities(parameters: list[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    kernel, bias = parameters
    return softmax(inputs @ kernel + bias, axis=1)


def train(parameters: list[np.ndarray], inputs: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    for _ in range(20):
        errors = probabilities(parameters, inputs) - np.eye(10)[labels]
        gradients = inputs.T @ errors / len(labels), errors.mean(axis=0)
        parameters = [array - 0.5 * gradient for array, gradient in zip(parameters, gradients, strict=True)]
    return parameters


def load_data(context: Context, server_round: int) -> tuple[np.ndarray, np.ndarray]:
    """This client's share of the digits. The first few clients turn malicious along the way."""
    index, count = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    inputs, labels = TRAIN_INPUTS[index::count], TRAIN_LABELS[index::count]
    settings = context.run_config
    if index < int(settings["flipping-clients"]) and server_round >= int(settings["flip-from-round"]):
        labels = np.where(labels == 1, 9, labels)
    return inputs, labels
