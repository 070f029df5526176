"""A model of 10 million values for digits."""

import math

from torch import nn


def wide(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers = [nn.Linear(math.prod(shape), 3125), nn.ReLU(), nn.Linear(3125, 3125), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(3125, classes))
