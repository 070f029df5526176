"""What sets one client apart from the others: the `[sites.NAME]` groups that it belongs to."""

import math
import zlib
from functools import lru_cache

import numpy as np

from fedcouple import plugins
from fedcouple.config import Config, SiteGroup, Training
from fedcouple.errors import FedcoupleError
from fedcouple.seeds import stream
from fedcouple.tasks.task import Examples, Schema, Task

_OWN_TRAINING = {"learning_rate", "epochs", "batch_size"}


@lru_cache(maxsize=64)
def _drawn(seed: int, name: str, share: float, clients: int) -> frozenset[int]:
    order = stream(seed, "sites", zlib.crc32(name.encode())).permutation(clients)
    return frozenset(order[: max(math.floor(share * clients + 0.5), int(share > 0))].tolist())


def _belongs(config: Config, name: str, index: int) -> bool:
    group = config.sites[name]
    if group.share is not None:
        return index in _drawn(config.seed, name, group.share, config.federation.clients)
    return group.clients is None or f"client-{index}" in group.clients


class Site:
    """Groups apply in the order of their names."""

    def __init__(self, config: Config, index: int) -> None:
        self._seed, self._index = config.seed, index
        self.groups = {
            name: config.sites[name] for name in sorted(config.sites) if _belongs(config, name, index)
        }

    def is_away(self, number: int) -> bool:
        groups = self.groups.values()
        absences = [span for group in groups for span in ([1, group.joins - 1], *group.outages)]
        return any(first <= number <= last for first, last in absences)

    def training(self, told: Training) -> Training:
        for group in self.groups.values():
            told = told.model_copy(update=group.model_dump(include=_OWN_TRAINING, exclude_none=True))
        return told

    def kept(self, count: int) -> np.ndarray:
        """Which of its examples it keeps: at least two, which BatchNorm needs."""
        size = max(2, round(count * math.prod(group.size for group in self.groups.values())))
        return np.sort(stream(self._seed, "site size", self._index).permutation(count)[:size])

    def labels(self, schema: Schema, labels: np.ndarray) -> np.ndarray:
        """Those of the examples that it keeps, with its mistakes."""
        labels, rng = labels[self.kept(len(labels))], stream(self._seed, "label noise", self._index)
        for group in self.groups.values():
            rows = np.flatnonzero(rng.random(len(labels)) < group.label_noise)
            if schema.has_one_label:
                classes = len(schema.classes)
                labels[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
            else:
                labels[rows] = labels[rng.integers(len(labels), size=len(rows))]
        return labels

    def examples(self, schema: Schema, examples: Examples) -> Examples:
        """The same in every round."""
        if not self.groups:
            return examples
        inputs = np.asarray(examples.inputs[self.kept(len(examples))])
        rng = stream(self._seed, "transform", self._index)
        for name, group in self.groups.items():
            inputs = _transformed(name, group, inputs, rng)
        return Examples(inputs, self.labels(schema, np.asarray(examples.labels)))


def try_transforms(config: Config, task: Task) -> None:
    for name, group in config.sites.items():
        _transformed(name, group, np.array(task.train.inputs[:16]), stream(0, "trial"))


def _transformed(title: str, group: SiteGroup, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    key, name = f"sites.{title}.transform", group.transform
    if not name:
        return inputs
    try:
        changed = np.asarray(plugins.load(name)(inputs, rng))
    except Exception as error:
        raise FedcoupleError(
            f"{key}: calling {name}(inputs, rng) raised {type(error).__name__}: {error}"
        ) from error
    if changed.shape != inputs.shape or changed.dtype.kind not in "biuf" or not np.isfinite(changed).all():
        raise FedcoupleError(f"{key}: {name} must return finite numbers in its inputs' shape, {inputs.shape}")
    if inputs.dtype == np.uint8:
        changed = changed.clip(0, 255)
    return (changed if inputs.dtype.kind == "f" else changed.round()).astype(inputs.dtype)
