"""Wei and Liu's Definition 1 and Theorem 1, tested on updates whose labels are known."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Separation:
    """Definition 1 on one sample, with Theorem 1's condition beside it."""

    coupled: bool
    share: float  # λ: the poisoned share of the sample
    direction: np.ndarray  # v: the top eigenvector of the mixture's covariance
    threshold: float  # τ, chosen to make the larger tail smallest
    honest_tail: float  # share of honest updates beyond τ
    poisoned_tail: float  # share of poisoned updates within τ
    gap: float  # ‖Δ‖², the squared distance between the two means
    required_gap: float  # 6φ²/λ

    @property
    def theorem_applies(self) -> bool:
        return self.share < 0.5 and self.gap >= self.required_gap


def _top_component(points: np.ndarray) -> tuple[float, np.ndarray]:
    _, singular_values, directions = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    return float(singular_values[0] ** 2 / len(points)), directions[0]


def separation(updates: np.ndarray, poisoned: np.ndarray) -> Separation:
    """Look for a τ with both Pr_H[|⟨X−μ, v⟩| > τ] < λ and Pr_P[|⟨X−μ, v⟩| < τ] < λ, given λ < ½."""
    updates = np.asarray(updates, dtype=np.float64)
    poisoned = np.asarray(poisoned, dtype=bool)
    if poisoned.all() or not poisoned.any():
        raise ValueError("Definition 1 needs both honest and poisoned updates")
    share = float(poisoned.mean())
    _, direction = _top_component(updates)
    distance = np.abs((updates - updates.mean(axis=0)) @ direction)

    # Only thresholds between observed distances: one that equals a distance would count it on neither side.
    levels = np.unique(distance)
    thresholds = np.append((levels[:-1] + levels[1:]) / 2, levels[-1] + 1)
    honest, poison = np.sort(distance[~poisoned]), np.sort(distance[poisoned])
    honest_tails = (len(honest) - np.searchsorted(honest, thresholds)) / len(honest)
    poisoned_tails = np.searchsorted(poison, thresholds) / len(poison)
    larger_tails = np.maximum(honest_tails, poisoned_tails)
    best = int(larger_tails.argmin())

    spread = max(_top_component(updates[poisoned])[0], _top_component(updates[~poisoned])[0])
    difference = updates[~poisoned].mean(axis=0) - updates[poisoned].mean(axis=0)
    return Separation(
        coupled=bool(larger_tails[best] < share < 0.5),
        share=share,
        direction=direction,
        threshold=float(thresholds[best]),
        honest_tail=float(honest_tails[best]),
        poisoned_tail=float(poisoned_tails[best]),
        gap=float(difference @ difference),
        required_gap=6 * spread / share,
    )
