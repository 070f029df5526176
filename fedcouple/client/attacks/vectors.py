"""Arithmetic on updates."""

import numpy as np

Update = dict[str, np.ndarray]  # trained parameters minus the global ones, without buffers


def flat(update: Update) -> np.ndarray:
    return np.concatenate([values.ravel() for values in update.values()])


def shaped(vector: np.ndarray, like: Update) -> Update:
    parts = np.split(vector, np.cumsum([values.size for values in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def scaled(update: Update, factor: float) -> Update:
    return {name: factor * values for name, values in update.items()}


def blend(honest: Update, poisoned: Update, strength: float) -> Update:
    """The honest update at a strength of 0, and the poisoned one at 1."""
    return {name: values + strength * (poisoned[name] - values) for name, values in honest.items()}


def within(values: np.ndarray, limit: float) -> np.ndarray:
    """The values, shrunk if their norm is above the limit."""
    norm = float(np.linalg.norm(values))
    return values * (limit / norm) if norm > limit else values
