"""What is usual in this federation, for each client and for all, and how unlikely a score is."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np
from scipy.special import stdtr

from fedcouple.coupling.robust import centre_and_spread, middle
from fedcouple.defence.evidence import TINY, Evidence

MEMORY = 0.65  # the weight of a client's earlier updates against its latest
ROUNDS, SEATS = 11, 10  # shared means follow this many rounds, and more where rounds have fewer seats
MIN_SAMPLES, FEW_ROUNDS = 10, 2
WINSOR = 3.0  # no update widens a spread by more than one that lies this many spreads out
POOLING = 0.3  # the part of a column's variance that is taken from the other columns
PEERS, PEER_POOLING = 48, 0.85  # the latest clients are the peers
STALE = 1.5  # times the usual move of the model
MOST_GAIN, RATE_STEP = 2.0, 0.5  # logarithms: of a norm that counts, and of a round's move in the rate kept
ALIKE = 0.6  # the agreement from which the clients count as holding like data
OFFSETS = "offsets"  # the measure that holds the model's
TAIL = 12  # degrees of freedom of the Student's t that honest scores are held to follow


def surprise(score: float) -> float:
    """Minus the logarithm of a score's tail probability."""
    return -math.log(float(stdtr(TAIL, -float(score))) + 1e-300)


class Calibration:
    """Signals ask it about named measures: arrays with a row for each of the round's updates.

    It learns those measures afterwards, once the policy has said which updates to learn from.
    """

    def __init__(self) -> None:
        self._past: dict[str, dict[str, np.ndarray]] = {}  # by client and measure; the latest client last
        self._means: dict[str, tuple[int, np.ndarray]] = {}  # each with the number of updates behind it
        self._models: dict[str, np.ndarray] = {}  # the sketch of the model that each client last trained
        self._estimated: list[np.ndarray] = []  # the model's last position, if that was only estimated
        self.agreement: float | None = None  # how alike the peers are: the median cosine of the first updates
        self.alike: list[str] = []  # the senders of those updates, if they agreed well

    def begin(self, number: int, evidence: Evidence) -> None:
        self._number = number
        self._clients = clients = evidence.clients
        if self._estimated and not evidence.estimated:
            self._relocate(evidence)
        self._estimated = [evidence.model_sketch, evidence.model_offsets] if evidence.estimated else []
        self._own: dict[str, np.ndarray] = {}
        self._shared: dict[str, tuple[np.ndarray, np.ndarray | bool, float]] = {}
        self._pasts = [self._past.get(client, {}) for client in clients]
        self._peers = list(itertools.islice(reversed(self._past.values()), PEERS))
        self.known = np.array([bool(past) for past in self._pasts], bool)

        # A model that has moved further than usual, beside a client's own steps, changes honest updates too.
        model, norms = evidence.model_sketch, np.linalg.norm(evidence.sketch, axis=1, keepdims=True)
        moves = np.array([self._models.get(client, model) for client in clients]) - model
        self._models.update(dict.fromkeys(clients, model))
        steps = self.past("step", logs := np.log(norms + TINY))
        moves = np.linalg.norm(moves, axis=1, keepdims=True) / np.exp(steps)
        self.unrest = np.maximum(moves / (self.mean("move", moves.clip(max=30), among=self.known) + TINY), 1)
        self.stale = ~self.known | (self.unrest[:, 0] > STALE)
        # Much shorter steps for nearly all, as under a lower learning rate, also point elsewhere.
        self.unrest = np.maximum(self.unrest, (math.exp(-self.calm(logs - steps)) / STALE) ** 0.5)

        # Later, updates agree little whatever the data, since what they share has been learned.
        if self.agreement is None and len(clients) > 2:
            units = evidence.sketch / (norms + TINY)
            self.agreement = max(float(middle((units @ units.T)[np.triu_indices(len(units), 1)])), 0)
            self.alike = list(clients) if self.agreement > ALIKE else []

    def _relocate(self, evidence: Evidence) -> None:
        """Move the remembered positions onto the true ones, as if the model had stood still for a round."""
        sketch, offsets = self._estimated
        self._models = {c: model + (evidence.model_sketch - sketch) for c, model in self._models.items()}
        for past in self._past.values() if evidence.classes else ():
            past[OFFSETS] = past[OFFSETS] + (evidence.model_offsets - offsets)

    @property
    def ready(self) -> bool:
        """Whether enough clients have returned for a change to be measured."""
        return self._count("move") >= MIN_SAMPLES

    def _count(self, name: str) -> int:
        return self._means[name][0] if name in self._means else 0

    def past(self, name: str, values: np.ndarray) -> np.ndarray:
        """Each client's running mean of a measure; for a newcomer, its present value."""
        before = self._recall(name, values)
        self._own[name] = MEMORY * before + (1 - MEMORY) * values
        return before

    def lasting(self, name: str, values: np.ndarray) -> np.ndarray:
        """As `past`, but over about half of the client's stay, so that coming often rewrites it no sooner."""
        now = np.full((len(values), 1), self._number, np.float32)
        first, latest = self._recall("first round", now), self._recall("latest round", now)
        before = self._recall(name, values)
        rate = np.clip(2 * (now - latest) / np.maximum(now - first, 1), 0, 1 - MEMORY)
        self._own |= {"first round": first, "latest round": now, name: before + rate * (values - before)}
        return before

    def _recall(self, name: str, values: np.ndarray) -> np.ndarray:
        return np.array([past.get(name, row) for past, row in zip(self._pasts, values, strict=True)])

    def has(self, name: str) -> np.ndarray:
        """Whether each client has a past on a measure."""
        return np.array([name in past for past in self._pasts])

    def mean(
        self, name: str, values: np.ndarray, rounds: float = ROUNDS, *, among: np.ndarray | bool = True
    ) -> np.ndarray:
        """The running mean of a measure over the updates that `among` marks. At first it is 0."""
        self._shared[name] = values, among, rounds
        return self._means[name][1] if name in self._means else np.zeros(values.shape[1:], np.float32)

    def spread(self, name: str, changes: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """How far clients usually stray from their own past, by column. Infinite until that is known."""
        variance = self.mean(name, changes)
        spread = np.sqrt((1 - POOLING) * variance + POOLING * variance.mean()) + 1e-6
        if (count := self._count(name)) < MIN_SAMPLES:
            spread[:] = np.inf
        else:  # a round's updates stray together, so a few rounds understate it, however many seats they have
            spread *= math.hypot(1, FEW_ROUNDS * min(len(changes) / count, 1))
        self.mean(
            name,
            np.minimum(np.abs(changes), WINSOR * spread) ** 2,
            among=self.known if among is None else among,
        )
        return spread

    def peers(self, name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centre and spread of the clients' running means. Each has one vote, however often it comes."""
        self.past(name, values)
        latest = [past[name] for past in self._peers]
        if len(latest) < 3:
            return middle(values), np.full(values.shape[1:], np.inf, np.float32)
        centre, spread = centre_and_spread(np.array(latest))
        # Attackers who have always been there widen a few columns, and few clients misjudge any one.
        return centre, np.sqrt((1 - PEER_POOLING) * spread**2 + PEER_POOLING * middle(spread) ** 2) + 1e-9

    def ever(self, name: str, flags: np.ndarray) -> np.ndarray:
        """The share of the clients that have ever shown each flag."""
        self._own[name] = self._recall(name, flags) | flags
        return np.mean([past[name] for past in self._peers] or flags, axis=0)

    def calm(self, changes: np.ndarray) -> float:
        """What nearly all of the round's clients show: a change of regime, such as a new learning rate."""
        ordered = np.sort(changes[self.known], axis=None)
        if len(ordered) < 2:
            return 0.0
        return float(min(max(0, ordered[len(ordered) // 5]), ordered[-1 - len(ordered) // 5]))

    def rate(self, name: str, logs: np.ndarray) -> np.ndarray:
        """The part of the logarithms of norms that changes in the learning rate explain.

        Pasts are kept without it, since clients that come seldom have each last met another rate.
        """
        latest = self.mean(f"{name} rate", logs[:, :1]).item()
        changes = logs - latest - self._recall(name, logs - latest)
        step = self.calm(changes)
        kept = latest + np.clip(step, -RATE_STEP, RATE_STEP)
        self.mean(f"{name} rate", np.full((len(logs), 1), kept), rounds=1)
        # Attackers who hold most seats can feign a step, so an update gets only as much as it shows itself.
        shown = changes.clip(min(step, 0), max(step, 0))
        return latest + np.where(self.has(name)[:, None], shown, min(max(step, -MOST_GAIN), MOST_GAIN))

    def gain(self, name: str, norms: np.ndarray) -> np.ndarray:
        """The logarithm of how much longer than its sender's usual one each update is, or else 0."""
        logs = np.log(norms + TINY)
        logs -= self.rate(name, logs)
        return np.maximum(logs - self.past(name, logs), 0)

    def sizes(self, name: str, norms: np.ndarray) -> np.ndarray:
        """What to divide each update by, so that neither a client's size nor the learning rate matters.

        Poison also enlarges an update, so half of its gain is left in.
        """
        norms = norms[:, None]
        return (norms + TINY) / np.exp(self.gain(name, norms).clip(max=MOST_GAIN) / 2)

    def learn(self, usual: np.ndarray, renewed: np.ndarray) -> None:
        """`usual` marks the updates that calibrate everyone; `renewed`, those that join their own past."""
        for name, (values, valid, rounds) in self._shared.items():
            finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)  # as when training diverges
            if len(values := values[usual & valid & finite]):
                count, mean = self._means.get(name, (0, 0.0))
                count += len(values)
                rate = max(len(values) / count, min(len(values) / SEATS, 1) / rounds)
                self._means[name] = count, np.asarray(mean + rate * (values.mean(axis=0) - mean))
        for row in np.flatnonzero(renewed):
            self._past.pop(client := self._clients[row], None)
            self._past[client] = {name: values[row].copy() for name, values in self._own.items()}

    def state(self) -> dict[str, Any]:
        tables: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for client, past in self._past.items():
            for name, values in past.items():
                tables[name][client] = values
        return {
            "clients": list(self._past),
            "past": {name: [list(table), np.array(list(table.values()))] for name, table in tables.items()},
            "means": dict(self._means),
            "agreement": self.agreement,
            "alike": self.alike,
            "models": [list(self._models), np.array(list(self._models.values()))],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._past = {client: {} for client in state["clients"]}
        for name, (clients, table) in state["past"].items():
            for client, values in zip(clients, table, strict=True):
                self._past[client][name] = values
        self._means = {name: (count, mean) for name, (count, mean) in state["means"].items()}
        self.agreement, self.alike = state["agreement"], state["alike"]
        self._models = dict(zip(*state["models"], strict=True))
