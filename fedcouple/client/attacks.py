"""What a malicious client does to its data before training, and to its update after."""

import numpy as np

from fedcouple import plugins
from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.scenario.trigger import stamped
from fedcouple.scenario.truth import ATTACKS, FLIP, share_of
from fedcouple.tasks.task import Examples, Schema

Update = dict[str, np.ndarray]  # trained parameters minus the global ones, without buffers


class Attack:
    """Does nothing. An attack overrides one method or both; a user's own is built the same way."""

    def __init__(self, config: Config, schema: Schema) -> None:
        self.config = config
        self.settings = config.attack
        self.schema = schema

    def poison_data(self, examples: Examples, rng: np.random.Generator) -> Examples:
        return examples

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        return update

    def _portion_of(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(rows)[: share_of(self.settings.portion, len(rows))]


class LabelFlip(Attack):
    def poison_data(self, examples: Examples, rng: np.random.Generator) -> Examples:
        labels = examples.labels.copy()
        for source, target in zip(self.settings.source, self.settings.target, strict=True):
            rows = np.flatnonzero(examples.labels == self.schema.class_index(source))
            labels[self._portion_of(rows, rng)] = self.schema.class_index(target)
        return Examples(examples.inputs, labels)


class SignFlip(Attack):
    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        return {name: -values for name, values in update.items()}


class RandomUpdate(Attack):
    """Gaussian noise with the honest update's norm."""

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        deviation = np.sqrt(np.mean(np.concatenate([values.ravel() for values in update.values()]) ** 2))
        return {name: rng.normal(0, deviation, values.shape) for name, values in update.items()}


class Backdoor(Attack):
    """Stamps the trigger on a portion of the examples and labels them as the target."""

    def poison_data(self, examples: Examples, rng: np.random.Generator) -> Examples:
        inputs, labels = examples.inputs.copy(), examples.labels.copy()
        rows = self._portion_of(np.arange(len(examples)), rng)
        inputs[rows], labels[rows] = stamped(inputs[rows]), self.schema.class_index(self.settings.target[0])
        return Examples(inputs, labels)


class ModelReplacement(Backdoor):
    """A backdoor boosted by the round's size, so that averaging yields the attacker's own model."""

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        return {name: values * self.config.federation.per_round for name, values in update.items()}


_BUILT_IN = {
    FLIP: LabelFlip,
    "sign-flip": SignFlip,
    "random": RandomUpdate,
    "backdoor": Backdoor,
    "model-replacement": ModelReplacement,
}


def build_attack(config: Config, schema: Schema) -> Attack:
    name = config.attack.name
    kind = plugins.load(name) if plugins.is_import_path(name) else _BUILT_IN.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Attack)):
        raise FedcoupleError(
            f"attack.name must be {', '.join(ATTACKS)}, or a subclass of Attack, not {name!r}"
        )
    return kind(config, schema)
