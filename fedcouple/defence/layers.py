"""Sketches every value of an update, layer by layer, by a projection that clients cannot know."""

import math

import numpy as np

from fedcouple.coupling.sketch import SecretFold
from fedcouple.defence.layout import Layout
from fedcouple.defence.updates import Updates

MAX_LAYERS = 4  # deeper models are sketched in this many runs of layers
WIDTH = 512


def _statistics(layout: Layout) -> list[str]:
    """BatchNorm's running variances, and the means that stand before them."""
    names = list(layout.spans)
    variances = [names.index(name) for name in layout.variances]
    return [name for at, name in enumerate(names) if at in variances or at + 1 in variances]


def group_layers(layout: Layout) -> dict[str, list[str]]:
    """The arrays under each label. A layer is a weight matrix with the vectors that follow it.

    Running statistics change far more than weights and would hide them, so they stand apart.
    """
    statistics = _statistics(layout)
    layers: list[list[str]] = []
    for name, span in layout.spans.items():
        if name not in statistics and span.stop > span.start:
            if not layers or len(layout.shapes[name]) > 1:
                layers.append([])
            layers[-1].append(name)
    groups = {}
    for run in np.array_split(range(len(layers)), min(len(layers), MAX_LAYERS)) if layers else ():
        label = " to ".join(dict.fromkeys([layers[run[0]][0], layers[run[-1]][0]]))
        groups[label] = [name for at in run for name in layers[at]]
    return groups | ({"running statistics": statistics} if statistics else {})


class LayerSketcher:
    def __init__(self, layout: Layout, secret: int) -> None:
        rng, groups = np.random.default_rng(secret), group_layers(layout)
        sizes = {name: math.prod(shape) for name, shape in layout.shapes.items()}
        self.labels = list(groups)
        self._width = min(max(sum(sizes[name] for name in names) for names in groups.values()), WIDTH)
        self._folds: dict[str, tuple[int, slice, SecretFold]] = {}
        for layer, names in enumerate(groups.values()):
            start = 0
            for name in names:
                width = min(sizes[name], self._width)
                start = min(start, self._width - width)  # arrays that fit side by side lose nothing
                self._folds[name] = layer, slice(start, start + width), SecretFold(sizes[name], width, rng)
                start += width

    def sketch(self, updates: Updates) -> tuple[np.ndarray, np.ndarray]:
        """The updates, as updates × layers × width, and the global model."""
        sketches = np.zeros((len(updates) + 1, len(self.labels), self._width), np.float32)
        for name, (layer, columns, fold) in self._folds.items():
            sketches[:-1, layer, columns] += updates.mapped(name, fold)
            sketches[-1, layer, columns] += fold(updates.base[name])
        return sketches[:-1], sketches[-1]
