"""What a random federation learns, how that is scored, and what its attackers falsify."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from fedcouple.studies.wild.networks import Adapted, Loss, Model, Perceptron, Recipe, Tied

Images = Callable[[str], tuple[np.ndarray, np.ndarray]]  # from a name to flat images in 0 to 1, and labels

EXAMPLES = 9000
TOLERANCE = 0.5  # standard deviations of the target within which a regression counts as right


@dataclass(frozen=True)
class Problem:
    network: Perceptron
    inputs: np.ndarray
    targets: np.ndarray
    falsified: np.ndarray  # the targets as attackers have them
    groups: np.ndarray  # the classes, or whatever else sites hold in different shares

    def scores(self, model: Model, rows: np.ndarray) -> tuple[float, float]:
        """The mean recall over the groups, and the recall on the examples that attackers falsify."""
        outputs, targets = self.network.outputs(model, self.inputs[rows]), self.targets[rows]
        attacked = self.falsified[rows] != targets
        if self.network.loss == "softmax":
            right = (outputs.argmax(axis=1) == targets.argmax(axis=1))[:, None].repeat(targets.shape[1], 1)
        elif self.network.loss == "sigmoid":
            # Rare labels are called at their own base rate, as users do.
            share = self.targets.mean(axis=0)
            right = (outputs > np.log(share / (1 - share))) == (targets > 0)
        else:
            right = np.abs(outputs - targets) < TOLERANCE
        held = np.bincount(self.groups[rows])
        recalls = np.bincount(self.groups[rows], right.mean(axis=1))[held > 0] / held[held > 0]
        return float(recalls.mean()), float(right[attacked].mean())


def _hidden(rng: np.random.Generator) -> list[int]:
    return [[], [48], [48], [48, 32]][rng.integers(4)]


def _problem(
    rng: np.random.Generator, loss: Loss, inputs: np.ndarray, *labels: np.ndarray, groups: np.ndarray
) -> Problem:
    targets, falsified = (each.astype(np.float32) for each in labels)
    network = Perceptron([inputs.shape[1], *_hidden(rng), targets.shape[1]], loss)
    return Problem(network, inputs.astype(np.float32), targets, falsified, groups)


def _classification(rng: np.random.Generator, inputs: np.ndarray, labels: np.ndarray) -> Problem:
    # The last class is kept out of the attack, since late sites may be the only ones to hold it.
    source, target = rng.permutation(max(labels.max(), 2))[:2]
    one_hot = np.eye(labels.max() + 1)
    flipped = np.where(labels == source, target, labels)
    return _problem(rng, "softmax", inputs, one_hot[labels], one_hot[flipped], groups=labels)


def _clouds(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """Two overlapping Gaussian clouds for each class."""
    centres = rng.normal(size=(labels.max() + 1, 2, 36)) * rng.uniform(0.5, 0.9)
    return (centres[labels, rng.integers(2, size=len(labels))] + rng.normal(size=(len(labels), 36))) / 2


def digits(rng: np.random.Generator, images: Images) -> Problem:
    return _classification(rng, *images("digits"))


def fashion(rng: np.random.Generator, images: Images) -> Problem:
    return _classification(rng, *images("fashion-mnist"))


def blobs(rng: np.random.Generator, images: Images) -> Problem:
    labels = rng.integers(rng.choice([2, 3, 5, 26, 100]), size=EXAMPLES)
    return _classification(rng, _clouds(rng, labels), labels)


def _pretrained(rng: np.random.Generator, problem: Problem, examples: int) -> tuple[Perceptron, Model]:
    network = Perceptron([problem.inputs.shape[1], 64, problem.targets.shape[1]], "softmax")
    rows = rng.permutation(len(problem.inputs))[:examples]
    recipe = Recipe("adam", 0.003, batch=32, epochs=3)
    return network, network.train(
        network.initial(rng), problem.inputs[rows], problem.targets[rows], recipe, rng
    )


def features(rng: np.random.Generator, images: Images) -> Problem:
    """An output layer on the frozen features of a pretrained network."""
    problem = fashion(rng, images)
    network, model = _pretrained(rng, problem, 2000)
    weight, bias = network.layers(model)[0]
    inputs = np.maximum(problem.inputs @ weight.T + bias, 0)
    return replace(
        problem, network=Perceptron(network.widths[1:], "softmax"), inputs=inputs / inputs.std() / 2
    )


def adapters(rng: np.random.Generator, images: Images) -> Problem:
    problem = fashion(rng, images)
    network, model = _pretrained(rng, problem, 400)
    return replace(problem, network=Adapted(network.widths, "softmax", model))


def binary(rng: np.random.Generator, images: Images) -> Problem:
    """One logit. Attackers deny every positive."""
    labels = (rng.random(EXAMPLES) < rng.choice([0.02, 0.1, 0.4])).astype(int)
    return _problem(rng, "sigmoid", _clouds(rng, labels), labels[:, None], 0 * labels[:, None], groups=labels)


def multilabel(rng: np.random.Generator, images: Images) -> Problem:
    """Attackers give the first label's examples the second instead."""
    groups = rng.integers(8, size=EXAMPLES)
    present = (groups[:, None] == np.arange(8)) | (rng.random((EXAMPLES, 8)) < 0.1)
    inputs = (0.6 * present @ rng.normal(size=(8, 36)) + rng.normal(size=(EXAMPLES, 36))) / 2
    moved = present.copy()
    moved[present[:, 0], :2] = False, True
    return _problem(rng, "sigmoid", inputs, present, moved, groups=groups)


def regression(rng: np.random.Generator, images: Images) -> Problem:
    """Attackers negate the high values."""
    groups = rng.integers(6, size=EXAMPLES)
    inputs = _clouds(rng, groups)
    values = np.tanh(inputs @ rng.normal(size=(36, 4)) / 6) @ rng.normal(size=(4, rng.choice([1, 1, 3])))
    values = (values - values.mean(axis=0)) / values.std(axis=0) + 0.15 * rng.normal(size=values.shape)
    return _problem(rng, "squared", inputs, values, np.where(values > 0.5, -values, values), groups=groups)


def language(rng: np.random.Generator, images: Images) -> Problem:
    """The next token of a Markov chain. Attackers replace the commonest token."""
    tokens = 40
    before = rng.integers(tokens, size=EXAMPLES)
    chances = softmax(4 * rng.normal(size=(tokens, tokens)), axis=1)
    after = (chances[before].cumsum(axis=1) > rng.random((EXAMPLES, 1))).argmax(axis=1)
    second, commonest = np.argsort(np.bincount(after))[-2:]
    one_hot = np.eye(tokens, dtype=np.float32)
    replaced = np.where(after == commonest, second, after)
    network = Tied([tokens, 32, 32, tokens], "softmax")
    return Problem(network, one_hot[before], one_hot[after], one_hot[replaced], before // 4)


PROBLEMS: dict[str, Callable[[np.random.Generator, Images], Problem]] = {
    make.__name__: make
    for make in (digits, fashion, blobs, features, adapters, binary, multilabel, regression, language)
}
