"""Small ReLU networks in NumPy, so that a whole federation trains in under a second."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy.special import expit

Model = dict[str, np.ndarray]
Layers = list[tuple[np.ndarray, np.ndarray]]  # weights and biases
Loss = Literal["softmax", "sigmoid", "squared"]


@dataclass(frozen=True)
class Recipe:
    """How a site trains for one round. The optimiser starts afresh each time."""

    optimizer: str
    rate: float
    batch: int
    epochs: int
    weight_decay: float = 0.0
    head_only: bool = False


def _uniform(rng: np.random.Generator, inputs: int, *shape: int) -> np.ndarray:
    return (rng.uniform(-1, 1, shape) / inputs**0.5).astype(np.float32)


class Perceptron:
    """Its model holds every layer. Subclasses build the layers from other arrays."""

    def __init__(self, widths: list[int], loss: Loss) -> None:
        self.widths, self.loss = widths, loss

    def initial(self, rng: np.random.Generator) -> Model:
        model = {}
        for depth, (inputs, outputs) in enumerate(pairwise(self.widths)):
            model[f"layers.{depth}.weight"] = _uniform(rng, inputs, outputs, inputs)
            model[f"layers.{depth}.bias"] = _uniform(rng, inputs, outputs)
        return model

    def layers(self, model: Model) -> Layers:
        arrays = list(model.values())
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def chain(self, model: Model, slopes: Layers) -> list[np.ndarray]:
        """The gradient of each of the model's arrays, from those of the layers."""
        return [array for layer in slopes for array in layer]

    def _activations(self, layers: Layers, inputs: np.ndarray) -> list[np.ndarray]:
        values = [inputs]
        for weight, bias in layers[:-1]:
            values.append(np.maximum(values[-1] @ weight.T + bias, 0))
        return [*values, values[-1] @ layers[-1][0].T + layers[-1][1]]

    def outputs(self, model: Model, inputs: np.ndarray) -> np.ndarray:
        return self._activations(self.layers(model), inputs)[-1]

    def losses(self, model: Model, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        outputs = self.outputs(model, inputs)
        if self.loss == "squared":
            return ((outputs - targets) ** 2).sum(axis=1) / 2
        if self.loss == "sigmoid":
            return (np.logaddexp(0, outputs) - outputs * targets).sum(axis=1)
        outputs -= outputs.max(axis=1, keepdims=True)
        return np.log(np.exp(outputs).sum(axis=1)) - np.vecdot(outputs, targets)

    def gradient(self, model: Model, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Of the mean loss, flat."""
        layers = self.layers(model)
        *seen, guess = self._activations(layers, inputs)
        if self.loss == "softmax":
            guess = np.exp(guess - guess.max(axis=1, keepdims=True))
            guess /= guess.sum(axis=1, keepdims=True)
        elif self.loss == "sigmoid":
            guess = expit(guess)
        error, slopes = (guess - targets) / len(inputs), []
        for depth in reversed(range(len(layers))):
            slopes.append((error.T @ seen[depth], error.sum(axis=0)))
            if depth:
                error = error @ layers[depth][0] * (seen[depth] > 0)
        return np.concatenate(self.chain(model, slopes[::-1]), axis=None)

    def train(
        self, model: Model, inputs: np.ndarray, targets: np.ndarray, recipe: Recipe, rng: np.random.Generator
    ) -> Model:
        values = np.concatenate(list(model.values()), axis=None)
        cuts = np.cumsum([array.size for array in model.values()])[:-1]
        parts = zip(model.items(), np.split(values, cuts), strict=True)
        trained = {name: part.reshape(array.shape) for (name, array), part in parts}
        free = slice(cuts[-2] if recipe.head_only and len(cuts) > 1 else 0, None)
        moving, step = values[free], 0
        mean, square = np.zeros((2, len(moving)), np.float32)
        for _ in range(recipe.epochs):
            order = rng.permutation(len(inputs))
            for rows in np.array_split(order, -(-len(order) // recipe.batch)):
                slope, step = self.gradient(trained, inputs[rows], targets[rows])[free], step + 1
                if recipe.optimizer == "momentum":
                    slope = mean = 0.9 * mean + slope
                elif recipe.optimizer == "rmsprop":
                    square += 0.1 * (slope * slope - square)
                    slope /= np.sqrt(square) + 1e-8
                elif recipe.optimizer == "adam":
                    mean += 0.1 * (slope - mean)
                    square += 0.001 * (slope * slope - square)
                    slope = mean / (np.sqrt(square) + 1e-9) * ((1 - 0.999**step) ** 0.5 / (1 - 0.9**step))
                if recipe.weight_decay:
                    moving *= 1 - recipe.weight_decay
                moving -= recipe.rate * slope
        return trained


class Adapted(Perceptron):
    """Low-rank adapters (LoRA) on frozen layers, which never travel."""

    RANK = 4

    def __init__(self, widths: list[int], loss: Loss, frozen: Model) -> None:
        super().__init__(widths, loss)
        self._frozen = super().layers(frozen)

    def initial(self, rng: np.random.Generator) -> Model:
        model = {}
        for depth, (inputs, outputs) in enumerate(pairwise(self.widths)):
            model[f"layers.{depth}.lora_A.weight"] = _uniform(rng, inputs, self.RANK, inputs)
            model[f"layers.{depth}.lora_B.weight"] = np.zeros((outputs, self.RANK), np.float32)
        return model

    def layers(self, model: Model) -> Layers:
        adapters = zip(self._frozen, super().layers(model), strict=True)
        return [(weight + up @ down, bias) for (weight, bias), (down, up) in adapters]

    def chain(self, model: Model, slopes: Layers) -> list[np.ndarray]:
        adapters = zip(slopes, super().layers(model), strict=True)
        return [part for (slope, _), (down, up) in adapters for part in (up.T @ slope, slope @ down.T)]


class Tied(Perceptron):
    """A next-token model whose embedding is also its output layer. Widths: tokens, width, width, tokens."""

    def initial(self, rng: np.random.Generator) -> Model:
        tokens, width = self.widths[:2]
        return {
            "embedding.weight": _uniform(rng, 4, tokens, width),
            "mixer.weight": _uniform(rng, width, width, width),
            "mixer.bias": _uniform(rng, width, width),
        }

    def layers(self, model: Model) -> Layers:
        embedding, weight, bias = model.values()
        none = np.zeros(1, np.float32)
        return [(embedding.T, none), (weight, bias), (embedding, none)]

    def chain(self, model: Model, slopes: Layers) -> list[np.ndarray]:
        return [slopes[0][0].T + slopes[2][0], *slopes[1]]
