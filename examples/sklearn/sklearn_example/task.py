"""The model and the data."""

import numpy as np
from flwr.app import Context
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

_inputs, _labels = load_digits(return_X_y=True)
TRAIN_INPUTS, TEST_INPUTS, TRAIN_LABELS, TEST_LABELS = train_test_split(
    _inputs / 16, _labels, test_size=0.2, stratify=_labels, random_state=0
)


def initial_parameters() -> list[np.ndarray]:
    return [np.zeros((10, 64)), np.zeros(10)]


def model_with(parameters: list[np.ndarray]) -> LogisticRegression:
    """A model that goes on from these parameters for one step each time that it is fitted."""
    model = LogisticRegression(max_iter=1, warm_start=True)
    model.classes_ = np.arange(10)
    model.coef_, model.intercept_ = parameters
    return model


def load_data(context: Context, server_round: int) -> tuple[np.ndarray, np.ndarray]:
    """This client's share of the digits. The first few clients turn malicious along the way."""
    index, count = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    inputs, labels = TRAIN_INPUTS[index::count], TRAIN_LABELS[index::count]
    settings = context.run_config
    if index < int(settings["flipping-clients"]) and server_round >= int(settings["flip-from-round"]):
        labels = np.where(labels == 1, 9, labels)
    return inputs, labels


def fit(model: LogisticRegression, inputs: np.ndarray, labels: np.ndarray) -> None:
    """scikit-learn drops the row of a class that it does not see, so each gets an example of no weight."""
    weights = np.concatenate([np.ones(len(labels)), np.zeros(10)])
    model.fit(np.vstack([inputs, np.zeros((10, 64))]), np.append(labels, range(10)), sample_weight=weights)
