"""A task of one's own: five spiral arms, and a small network that tells them apart."""

from pathlib import Path

import numpy as np
from torch import nn

ARMS = ["red", "orange", "yellow", "green", "blue"]
POINTS = 4_000


def data(path: Path | None) -> dict[str, np.ndarray]:
    """Every process calls this, so its random numbers have a fixed seed."""
    generator = np.random.default_rng(0)
    arm = generator.integers(len(ARMS), size=POINTS)
    radius = generator.uniform(0.2, 1, POINTS)
    angle = 2 * np.pi * arm / len(ARMS) + 2 * radius + generator.normal(0, 0.15, POINTS)
    points = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return {"x": points, "y": arm, "classes": np.array(ARMS)}


def model(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(shape[0], 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, classes)
    )
