"""Attacks on accuracy. μ and σ are the mean and the deviation of the attackers' honest updates."""

import numpy as np
from scipy.spatial.distance import pdist, squareform
from scipy.special import ndtri

from fedcouple.client.attacks.base import Attack
from fedcouple.client.attacks.coalition import Trained
from fedcouple.client.attacks.vectors import Update, flat, scaled, shaped
from fedcouple.defence.rules.krum import krum_scores
from fedcouple.scenario.attacks import AlieOptions, FangOptions, IpmOptions, MinMaxOptions

FANG_REACH = 2.0  # the paper's b
FANG_SMALLEST = 1e-5


class SignFlip(Attack):
    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        return scaled(update, -1)


class RandomUpdate(Attack):
    """Gaussian noise with the honest update's norm."""

    def poison_update(self, update: Update, rng: np.random.Generator) -> Update:
        deviation = np.sqrt(np.mean(flat(update) ** 2))
        return {name: rng.normal(0, deviation, values.shape) for name, values in update.items()}


class FromHonestUpdates(Attack):
    """Sends a vector made from the attackers' honest updates, with the buffers of its own honest training."""

    def vector(self, honest: np.ndarray, seats: int, attackers: int) -> np.ndarray:
        raise NotImplementedError

    def craft(self) -> Trained:
        coalition = self.coalition
        vector = self.vector(
            coalition.honest_updates, self.config.federation.per_round, len(coalition.seated)
        )
        return coalition.honest.sending(shaped(vector, coalition.honest.update))


def paper_z(seats: int, attackers: int) -> float:
    """The z at which enough honest clients lie further out to make a majority with the attackers."""
    honest = max(seats - attackers, 2)
    needed = min(max(seats // 2 + 1 - attackers, 1), honest - 1)  # the formula is infinite beyond these
    return float(ndtri((honest - needed) / honest))


class Alie(FromHonestUpdates):
    """A Little Is Enough (Baruch, Baruch and Goldberg, 2019): μ − zσ."""

    options_type = AlieOptions

    def vector(self, honest: np.ndarray, seats: int, attackers: int) -> np.ndarray:
        z = self.attack_options.z
        return np.asarray(
            honest.mean(axis=0) - (paper_z(seats, attackers) if z == "paper" else z) * honest.std(axis=0)
        )


class Ipm(FromHonestUpdates):
    """Inner product manipulation (Xie, Koyejo and Gupta, 2020): −εμ."""

    options_type = IpmOptions

    def vector(self, honest: np.ndarray, seats: int, attackers: int) -> np.ndarray:
        return np.asarray(-self.attack_options.epsilon * honest.mean(axis=0))


class MinMax(FromHonestUpdates):
    """Shejwalkar and Houmansadr (2021): μ + γp, no further from any honest update than two of them are apart.

    p is −μ, −sign(μ) or −σ. The paper searches for the largest γ. It is the root of a quadratic.
    """

    options_type = MinMaxOptions

    def vector(self, honest: np.ndarray, seats: int, attackers: int) -> np.ndarray:
        mean = honest.mean(axis=0, dtype=np.float64)
        offsets = honest - mean
        directions = {"mean": mean, "sign": np.sign(mean), "deviation": offsets.std(axis=0)}
        direction = -directions[self.attack_options.direction]
        direction /= np.linalg.norm(direction) or 1
        return np.asarray(mean + self.reach(offsets, direction) * direction)

    def reach(self, offsets: np.ndarray, direction: np.ndarray) -> float:
        along, widest = offsets @ direction, pdist(offsets, "sqeuclidean").max()
        return float(np.min(along + np.sqrt(np.maximum(along**2 + widest - np.vecdot(offsets, offsets), 0))))


class MinSum(MinMax):
    """The same, but its summed squared distance to the honest updates is at most that of any of them."""

    def reach(self, offsets: np.ndarray, direction: np.ndarray) -> float:
        # Σ_j ‖x − Δ_j‖² is n‖x − μ‖² plus a constant.
        return float(np.linalg.norm(offsets, axis=1).max())


def past_the_extremes(honest: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Beyond the honest value that lies furthest against μ, by up to a factor of b. `draws` are in [0, 1]."""
    rising = honest.mean(axis=0) > 0
    edge = np.where(rising, honest.min(axis=0), honest.max(axis=0))
    far = np.where(rising == (edge > 0), edge / FANG_REACH, edge * FANG_REACH)
    return np.asarray(edge + draws * (far - edge))


def chosen_by_krum(honest: np.ndarray, seats: int, attackers: int) -> np.ndarray:
    """−λ sign(μ), with λ halved from 1 until Krum prefers it to honest updates in the other seats."""
    direction, size = -np.sign(honest.mean(axis=0)), 1.0
    others = honest[: max(seats - attackers, 2)]
    count = attackers + len(others)
    while size > FANG_SMALLEST:
        distances = squareform(pdist(np.vstack([size * direction, others]), "sqeuclidean"))
        rows = np.maximum(np.arange(count) - attackers + 1, 0)
        assumed = min(attackers, max((count - 3) // 2, 0))  # Krum needs K ≥ 2f + 3
        if krum_scores(distances[np.ix_(rows, rows)], count - assumed - 2).argmin() == 0:
            break
        size /= 2
    return np.asarray(size * direction)


class Fang(FromHonestUpdates):
    """Fang, Cao, Jia and Gong (2020): against the sign of μ, as far as the trimmed mean or Krum allows."""

    options_type = FangOptions

    def vector(self, honest: np.ndarray, seats: int, attackers: int) -> np.ndarray:
        if self.attack_options.against == "krum":
            return self.coalition.shared("fang", lambda: chosen_by_krum(honest, seats, attackers))
        return past_the_extremes(honest, self._round_stream().random(honest.shape[1:]))
