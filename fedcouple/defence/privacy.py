"""Clipping, Gaussian noise and the account of what they guarantee."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fedcouple.defence.options import Count, Fraction, NonNegative, Positive, checked
from fedcouple.defence.updates import EVERY, Updates

ADJACENCY = "replace all of one client's data; who took part is public"
DELTA = 1e-5
SENSITIVITY = 2  # two clipped updates differ by up to 2S
NoiseOn = Literal["update", "aggregate"]


@checked
def noise_multiplier_for(
    *, target_epsilon: Annotated[float, Field(ge=1e-3, le=1e6)], rounds: Count, delta: Fraction = DELTA
) -> float:
    """The least σ, to six decimals, at which that many rounds stay within (`target_epsilon`, `delta`)."""
    from dp_accounting import get_sigma_gaussian  # slow to import

    exact = SENSITIVITY * math.sqrt(rounds) * get_sigma_gaussian(target_epsilon, delta)
    return math.ceil(exact * 1e6) / 1e6


@dataclass(frozen=True)
class Guarantee:
    """(ε, δ) for everything released so far, or no ε and the reason."""

    epsilon: float | None
    delta: float
    adjacency: str
    nominal: bool  # the noise came from a seed, so whoever knows the seed can subtract it
    void_because: str | None


class NoisedUpdates:
    """Clipped updates, each with its own Gaussian noise.

    Noise is drawn one update at a time only for the values that are read. For all others the sum's
    noise is drawn at once, which has the same distribution as long as nothing else depends on them.
    """

    def __init__(
        self, updates: Updates, clips: np.ndarray, deviation: float, rng: np.random.Generator
    ) -> None:
        self.layout, self.base, self.clients = updates.layout, updates.base, updates.clients
        self._updates, self._clips = updates, clips.astype(updates.layout.dtype)
        self._deviation, self._rng = deviation, rng
        self._drawn: list[tuple[str, slice, slice, np.ndarray]] = []

    def _noise(self, shape: tuple[int, ...], factor: float = 1.0) -> np.ndarray:
        noise = self._rng.standard_normal(shape, dtype=self.layout.dtype)
        noise *= self._deviation * factor
        return noise

    def array(self, name: str, rows: slice = EVERY, values: slice = EVERY) -> np.ndarray:
        clipped = self._updates.array(name, rows, values) * self._clips[rows, None]
        noise = self._noise(clipped.shape)
        self._drawn.append((name, rows, values, noise))
        clipped += noise
        return clipped

    def combine(self, coefficients: np.ndarray) -> np.ndarray:
        total = self._updates.combine(coefficients * self._clips)
        size = float(np.linalg.norm(coefficients))
        for name, span in self.layout.spans.items():
            noise = self._noise((span.stop - span.start,), size)
            drawn = [entry[1:] for entry in self._drawn if entry[0] == name]
            for _, values, _ in drawn:
                noise[values] = 0
            for rows, values, each in drawn:
                noise[values] += coefficients[rows].astype(each.dtype) @ each
            total[span] += noise
        return total

    def whole(self) -> Updates:
        """Every value noised, for a rule that reads them all."""
        matrix = self._updates.matrix()
        for row, clip in zip(matrix, self._clips, strict=True):
            row *= clip
            row += self._noise(row.shape)
        return self._updates.with_matrix(matrix)


class Privacy:
    """Client-level differential privacy: clip each update to S, then add N(0, σ²S²).

    Parameters
    ----------
    noise_multiplier : float
        σ. With the number of rounds it alone sets ε.
    clipping_norm : float
        S. It has no default, because the right value is near the norm of your clients' updates.
    noise_on : "update" or "aggregate"
        Whether each update gets its own noise, or their sum gets it once.
    delta : float
        The δ at which ε is reported.
    """

    @checked
    def __init__(
        self,
        *,
        noise_multiplier: NonNegative,
        clipping_norm: Positive,
        noise_on: NoiseOn = "update",
        delta: Fraction = DELTA,
    ) -> None:
        self.noise_multiplier = noise_multiplier
        self.clipping_norm = clipping_norm
        self.noise_on = noise_on
        self.delta = delta
        self._spent = 0.0  # Σ (sensitivity / noise)² over rounds: Gaussian releases compose by adding these
        self._nominal = False
        self._void_because = None if noise_multiplier else "the noise multiplier is 0"

    @property
    def deviation(self) -> float:
        return self.noise_multiplier * self.clipping_norm

    def clips(self, updates: Updates) -> np.ndarray:
        return self.clipping_norm / np.maximum(updates.norms, self.clipping_norm)

    def add_noise(self, mean: np.ndarray, count: int, rng: np.random.Generator) -> None:
        """Noise a mean of `count` clipped updates in place, as if their sum had been noised."""
        noise = rng.standard_normal(len(mean), dtype=mean.dtype)
        noise *= self.deviation / count
        mean += noise

    def void(self, reason: str) -> None:
        self._void_because = self._void_because or reason

    def charge(self, *, seeded: bool, rounds: int = 1) -> None:
        """Count rounds against every client. Sampling earns no discount: attackers can steer it."""
        self._nominal |= seeded
        if self.noise_multiplier:
            self._spent += rounds * (SENSITIVITY / self.noise_multiplier) ** 2

    def guarantee(self) -> Guarantee:
        from dp_accounting import get_epsilon_gaussian  # slow to import

        epsilon = None
        if self._void_because is None:
            epsilon = (
                float(get_epsilon_gaussian(self._spent**-0.5, self.delta, tol=1e-6)) if self._spent else 0.0
            )
        return Guarantee(epsilon, self.delta, ADJACENCY, self._nominal, self._void_because)

    def state(self) -> dict[str, Any]:
        return {"spent": self._spent, "nominal": self._nominal, "void_because": self._void_because}

    def restore(self, state: dict[str, Any]) -> None:
        self._spent, self._nominal = state["spent"], state["nominal"]
        self._void_because = state["void_because"] or self._void_because
