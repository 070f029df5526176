"""Who attacks, when, and who gets a seat."""

import math
from collections.abc import Sequence

import numpy as np

from fedcouple.config import AttackSettings, Config
from fedcouple.seeds import stream

FLIP = "label-flip"
SEATED, MEMORY = "coalition", "memory"  # the records that a simulation passes among attackers


def client_name(index: int) -> str:
    return f"client-{index}"


def share_of(share: float, count: int) -> int:
    """Rounded half up, and never none for a share above 0 of something."""
    return min(count, max(math.floor(share * count + 0.5), int(share > 0)))


def attacks_in(attack: AttackSettings, seed: int, index: int, number: int) -> bool:
    """Whether a malicious client attacks in a round."""
    return number >= attack.start and stream(seed, "skip", number, index).random() >= attack.skip


class Scenario:
    """A simulation's cast. Raising λ adds attackers to those that a lower λ has."""

    def __init__(self, config: Config) -> None:
        self.config = config
        count = config.federation.clients
        self.indices = {client_name(index): index for index in range(count)}
        order = stream(config.seed, "cast").permutation(count)
        if config.data.partition == "missing-class":
            # As in the paper, attackers come from the clients that hold the class.
            holders = count - round(config.data.missing_share * count)
            order = order[np.argsort(order >= holders, kind="stable")]
        self.malicious = np.zeros(count, bool)
        self.malicious[order[: share_of(config.attack.malicious, count)]] = True
        self._always_online = order[::-1][: share_of(config.federation.always_online, count)]

    def malicious_names(self) -> list[str]:
        return [client_name(int(index)) for index in np.flatnonzero(self.malicious)]

    def attacks(self, client: str, number: int) -> bool:
        index = self.indices[client]
        return bool(self.malicious[index]) and attacks_in(self.config.attack, self.config.seed, index, number)

    def sample(self, number: int, clients: Sequence[str], seats: int) -> list[str]:
        """Each seat goes to an attacker with chance α, and is drawn again for a repeat or a banned client.

        That is weighted sampling without replacement, which Gumbel keys do without looping.
        """
        attack, federation = self.config.attack, self.config.federation
        odds = np.ones(len(self.malicious))
        _favour(odds, self._always_online, federation.always_online_availability)
        if attack.availability != "uniform" and number >= attack.start:
            _favour(odds, np.flatnonzero(self.malicious), attack.availability)
        keys = np.log(odds + 1e-100) + stream(self.config.seed, "seats", number).gumbel(size=len(odds))
        return sorted(clients, key=lambda client: -keys[self.indices[client]])[:seats]


def _favour(odds: np.ndarray, group: np.ndarray, chance: float) -> None:
    """Give the group that chance in all, and the others the rest."""
    if 0 < len(group) < len(odds):
        odds[group] = 0
        odds *= (1 - chance) / (odds.sum() + 1e-100)
        odds[group] = chance / len(group)
