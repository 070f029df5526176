"""A softmax regression on the digits, trained by twelve clients inside the test's process."""

import numpy as np
from flwr.app import MetricRecord
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import recall_score

from tests.support import FIRST_NODE, LocalGrid, arrays_in, model_in, record_of, reply_to, round_of, seat_of

CLIENTS, ROUNDS, START = 12, 20, 12
FLIPPERS = ["client-0", "client-1", "client-2", "client-3"]
INPUTS, LABELS = load_digits(return_X_y=True)
INPUTS = INPUTS / 16


def blank_model():
    return {"out.weight": np.zeros((10, 64)), "out.bias": np.zeros(10)}


def predictions(model):
    weight, bias = model.values()
    return (INPUTS @ weight.T + bias).argmax(axis=1)


def trained(model, seat, number, flips):
    """A client's model after some steps on a fresh sample of the digits, with 1 labelled as 9 if it flips."""
    rows = np.random.default_rng([seat, number]).choice(len(LABELS), 150, replace=False)
    inputs, labels = INPUTS[rows], np.where(flips & (LABELS[rows] == 1), 9, LABELS[rows])
    weight, bias = model.values()
    for _ in range(20):
        errors = softmax(inputs @ weight.T + bias, axis=1) - np.eye(10)[labels]
        weight, bias = weight - 0.5 * errors.T @ inputs / len(rows), bias - 0.5 * errors.mean(axis=0)
    return dict(zip(model, (weight, bias), strict=True))


def scores(_, record):
    guesses = predictions(arrays_in(record))
    recall = recall_score(LABELS, guesses, average=None).tolist()
    return MetricRecord({"accuracy": float(np.mean(guesses == LABELS)), "recall": recall})


def run(kind, path, attack=range(START, ROUNDS + 1), rounds=ROUNDS, names=None, evaluate=scores, **options):
    """Record a run of a strategy, with the FLIPPERS at work in the rounds of `attack`."""

    def answer(instruction):
        seat, number = seat_of(instruction), round_of(instruction)
        flips = seat < len(FLIPPERS) and number in attack
        return reply_to(instruction, trained(model_in(instruction), seat, number, flips))

    names = names or [f"client-{seat}" for seat in range(CLIENTS)]
    grid = LocalGrid(answer, CLIENTS, dict(enumerate(names, FIRST_NODE)))
    strategy = kind(run_folder=path, fraction_evaluate=0.0, seed=0, **options)
    strategy.start(grid, record_of(blank_model()), rounds, evaluate_fn=evaluate)
    return path
