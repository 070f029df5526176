"""What an attack is, and the paper's own."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from fedcouple.client.attacks.coalition import Coalition, Trained
from fedcouple.client.attacks.vectors import Update
from fedcouple.config import Config
from fedcouple.scenario.attacks import FlipOptions, Options, options_of
from fedcouple.scenario.truth import share_of
from fedcouple.seeds import stream
from fedcouple.tasks.task import Examples, Schema, has_class


class Attack:
    """Does nothing. An attack overrides some of the `poison_` methods, or `craft`, which calls them.

    config, settings, schema: the run's settings, their [attack] section, and the data's classes and shape.
    options_type: a subclass of `Options` that declares further keys of [attack], and the attack's goal.
    attack_options: their values.
    coalition: what the attackers know in the present round, and their memory. Keep nothing on the attack
        itself: a simulation builds it anew for every round.
    """

    options_type: ClassVar[type[Options]] = Options
    coalition: Coalition

    def __init__(self, config: Config, schema: Schema) -> None:
        self.config = config
        self.settings = config.attack
        self.schema = schema
        self.attack_options: Any = options_of(config.attack)

    def poison_data(self, examples: Examples, rng: np.random.Generator) -> Examples:
        """The examples to train on. `rng` is the same in every round, so a choice of examples lasts."""
        return examples

    def poison_loss(self, model: nn.Module, loss: torch.Tensor) -> torch.Tensor:
        """What to minimise in place of a batch's loss."""
        return loss

    def poison_gradients(self, model: nn.Module) -> None:
        """May change each parameter's `grad` before a step."""

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        """What to send in place of the update that training made."""
        return update

    def craft(self) -> Trained:
        """The whole round. Scale, disguise and ramp are applied to its result."""
        coalition, config = self.coalition, self.coalition.config
        options = options_of(config.attack)
        examples = self.poison_data(coalition.examples, stream(config.seed, "poison data", coalition.index))
        spares_head = config.attack.freeze_output or options.disguise == "honest-head"
        head = coalition.head if spares_head else None
        trained = coalition.train(
            examples,
            epochs=options.epochs,
            frozen=[name for name in (head.weight, head.bias) if name] if head else [],
            penalty=self._if_overridden("poison_loss"),
            before_step=self._if_overridden("poison_gradients"),
        )
        return trained.sending(self.poison_update(dict(trained.update), self._round_stream()))

    def _if_overridden(self, hook: str) -> Any:
        """Training is faster without hooks."""
        return None if getattr(type(self), hook) is getattr(Attack, hook) else getattr(self, hook)

    def _round_stream(self) -> np.random.Generator:
        coalition = self.coalition
        return stream(coalition.config.seed, "poison update", coalition.round, coalition.index)

    def _portion_of(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(rows)[: share_of(self.settings.portion, len(rows))]


class LabelFlip(Attack):
    options_type = FlipOptions

    def poison_data(self, examples: Examples, rng: np.random.Generator) -> Examples:
        labels = examples.labels.copy()
        if self.schema.task == "regression":  # it has no classes, so high and low change places
            rows = self._portion_of(np.arange(len(labels)), rng)
            labels[rows] = 2 * labels.mean(axis=0) - labels[rows]
            return Examples(examples.inputs, labels)
        for flip in zip(self.settings.source, self.settings.target, strict=True):
            source, target = map(self.schema.class_index, flip)
            rows = self._portion_of(np.flatnonzero(has_class(examples.labels, [source])), rng)
            if self.schema.has_one_label:
                labels[rows] = target
            else:
                labels[rows, source], labels[rows, target] = 0, 1
        return Examples(examples.inputs, labels)
