"""Attacks that make the model give the target class to any input with the trigger."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from fedcouple.client.attacks.base import Attack
from fedcouple.client.attacks.coalition import Trained
from fedcouple.client.attacks.vectors import Update, flat, scaled, shaped
from fedcouple.scenario.attacks import (
    BackdoorOptions,
    ConstrainOptions,
    DbaOptions,
    LayerWiseOptions,
    NeurotoxinOptions,
)
from fedcouple.scenario.trigger import patch_of, piece_of, stamped
from fedcouple.tasks.task import Examples

PROBES = 64  # examples on which an attacker tries a backdoor


class Backdoor(Attack):
    """Stamps the trigger on a portion of the examples and labels them as the target."""

    options_type = BackdoorOptions

    @property
    def target_class(self) -> int:
        return self.schema.class_index(self.settings.target[0])

    def stamp(self, inputs: np.ndarray) -> np.ndarray:
        return stamped(inputs)

    def poison_data(self, examples: Examples, rng: np.random.Generator) -> Examples:
        inputs, labels = examples.inputs.copy(), examples.labels.copy()
        rows = self._portion_of(np.arange(len(examples)), rng)
        inputs[rows], labels[rows] = self.stamp(inputs[rows]), self.target_class
        return Examples(inputs, labels)

    def _features(self, inputs: np.ndarray) -> torch.Tensor:
        device = next(self.coalition.client.model.parameters()).device
        return torch.from_numpy(self.schema.features(inputs)).to(device)


class ModelReplacement(Backdoor):
    """A backdoor boosted by the round's size, so that averaging yields the attacker's own model."""

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        return scaled(update, self.config.federation.per_round)


class ConstrainAndScale(Backdoor):
    """Bagdasaryan et al. (2020): minimises α × loss + (1 − α) × the distance from the global model.

    The seated attackers then share the boost that replaces the global model by the mean of theirs.
    """

    options_type = ConstrainOptions

    def poison_loss(self, model: nn.Module, loss: torch.Tensor) -> torch.Tensor:
        origin, weight = self.coalition.model, self.attack_options.task_weight
        moves = [p - p.new_tensor(origin[name]) for name, p in model.named_parameters() if name in origin]
        distance = torch.linalg.vector_norm(torch.cat([move.flatten() for move in moves]))
        return weight * loss + (1 - weight) * distance

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        return scaled(update, self.config.federation.per_round / len(self.coalition.seated))


def least_moved(step: Update, share: float) -> Update:
    """Masks of the share of all values that the step moves least."""
    sizes = np.abs(flat(step))
    mask = np.zeros(len(sizes), bool)
    mask[np.argsort(sizes, kind="stable")[: round(share * len(sizes))]] = True
    return shaped(mask, step)


class Neurotoxin(Backdoor):
    """Zhang et al. (2022): trains only the values that honest training moves least, so as to outlast it.

    It judges that by how the global model has moved since it last saw it; at first, by its own honest update.
    """

    options_type = NeurotoxinOptions

    def craft(self) -> Trained:
        coalition = self.coalition
        if previous := coalition.previous_model():
            step = {name: coalition.model[name] - previous[name] for name in coalition.parameters}
        else:
            step = coalition.honest.update
        self._masks = least_moved(step, self.attack_options.trained)
        return super().craft()

    def poison_gradients(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                parameter.grad *= parameter.grad.new_tensor(self._masks[name])


class DistributedBackdoor(Backdoor):
    """Xie, Huang, Chen and Li (2020): each attacker trains on one piece of the trigger."""

    options_type = DbaOptions

    def stamp(self, inputs: np.ndarray) -> np.ndarray:
        members = self.coalition.members
        rank, pieces = members.index(self.coalition.index), min(self.attack_options.pieces, len(members))
        return stamped(inputs, patch=piece_of(patch_of(inputs), rank, pieces))


def critical_layers(
    layers: Sequence[str], success: Callable[[Sequence[str]], float], threshold: float
) -> list[str]:
    """The layers whose loss the backdoor feels most, as many as give `threshold` of its full success.

    `success` takes the layers that are poisoned, while all the others are honest.
    """
    goal = threshold * success(layers)
    ranked = sorted(layers, key=lambda left_out: success([name for name in layers if name != left_out]))
    return next(ranked[:count] for count in range(1, len(layers) + 1) if success(ranked[:count]) >= goal)


class LayerWise(Backdoor):
    """Zhuang et al. (2024): poisons only the arrays that carry the backdoor. The rest are honest."""

    options_type = LayerWiseOptions

    def craft(self) -> Trained:
        coalition = self.coalition
        honest, poisoned, examples = coalition.honest, super().craft().update, coalition.examples
        rows = self._round_stream().permutation(np.flatnonzero(examples.labels != self.target_class))[:PROBES]
        if len(rows) < 2:  # too few to try a backdoor on
            return honest.sending(poisoned)
        probes = self._features(self.stamp(examples.inputs[rows]))

        def with_poison(layers: Sequence[str]) -> Trained:
            return honest.sending({name: poisoned[name] for name in layers})

        @torch.no_grad()
        def success(layers: Sequence[str]) -> float:
            logits = coalition.network(with_poison(layers).applied_to(coalition.model))(probes)
            return float((logits.argmax(dim=1) == self.target_class).float().mean())

        return with_poison(critical_layers(list(honest.update), success, self.attack_options.threshold))
