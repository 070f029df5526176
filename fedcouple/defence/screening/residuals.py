"""What is new in each update, layer by layer, and whose recent updates share it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcouple.defence.evidence import TINY, Evidence

# The rounds before an update may explain others. Accomplices who come within them are compared with it, so
# poison must grow more slowly than that to pass as usual. Early updates go out of date too fast to wait long.
LEAST_LAG, MOST_LAG, LAG_SHARE = 4, 12, 1 / 3
DOUBTED_LAG = 15  # rounds for which an update in doubt is still compared
MOVES = 4  # rounds over which the model's own move is taken
BACKGROUND, LEAST_BACKGROUND = 48, 10  # updates
RIDGE = 1.0  # so that a single update, which may be poison, explains at most half of another
OWN_RIDGE = 0.01
PARTNERS, REMEMBERED = 256, 1024  # updates, and clients
POOLING = 3  # the power of a residual's size that weighs it in the sum of the recent ones
# A doubted update with this score taints the partners that are nearly as close to it as its closest.
TAINTING_SCORE, NEARLY = 3.0, 0.75


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + TINY)


@dataclass(frozen=True)
class Residuals:
    """Arrays are by update and layer. A residual is what the background and the sender's past leave over."""

    directions: np.ndarray  # of the residuals, with a last axis of their own
    sizes: np.ndarray  # of the residuals, as shares of the updates
    norms: np.ndarray  # of the updates
    coupling: np.ndarray  # the greatest cosine with another client's residual, or with their sum
    undoing: np.ndarray  # the cosine against what is new in the model's own last steps
    known: np.ndarray  # by update: whether its sender has an update old enough to explain it


@dataclass
class _Entry:
    number: int
    client: str
    sketch: np.ndarray
    direction: np.ndarray
    size: np.ndarray
    known: bool
    doubted: bool = False


class Background:
    """Honest updates are mostly mixtures of earlier ones, and what is left is each client's own.

    Accomplices share what is left. Sketches are kept in half precision, since every checkpoint holds them.
    """

    def __init__(self) -> None:
        self._updates: list[np.ndarray] = []
        self._own: dict[str, np.ndarray] = {}  # each client's latest part of the background; the latest last
        self._recent: list[_Entry] = []
        self._models: list[np.ndarray] = []

    def measure(self, number: int, evidence: Evidence) -> Residuals | None:
        """None until there is a background."""
        self._age(number)
        clients, sketches = evidence.clients, _unit(evidence.layer_sketches)
        self._models = [*self._models[1 - MOVES :], evidence.model_layer_sketch]
        known = np.array([client in self._own for client in clients])
        ready = len(self._updates) >= LEAST_BACKGROUND
        residuals, steps = self._regress(clients, sketches) if ready else (0 * sketches, sketches[:0])
        directions, sizes = _unit(residuals), np.linalg.norm(residuals, axis=-1)
        self._round = [
            _Entry(number, client, sketch.astype("e"), direction.astype("e"), size, bool(is_known))
            for client, sketch, direction, size, is_known in zip(
                clients, sketches, directions, sizes, known, strict=True
            )
        ]
        # Sites that join together may share what is new, so newcomers are held only against those in doubt.
        self._partners = [entry for entry in self._recent if entry.known or entry.doubted][-PARTNERS:]
        others = self._partners + self._round
        vectors = np.array([entry.direction for entry in others], np.float32)
        counts = np.outer(known, [entry.known for entry in others]) | [entry.doubted for entry in others]
        counts &= np.array(clients)[:, None] != np.array([entry.client for entry in others])
        self._cosines = directions.swapaxes(0, 1) @ vectors.transpose(1, 2, 0) * counts
        if not ready:
            return None
        # Accomplices who split the poison, or add noise to it, resemble their sum more than each other.
        weights = np.array([entry.size for entry in others]).T[:, None] ** POOLING * counts
        pooled = np.vecdot(directions, _unit(weights @ vectors.swapaxes(0, 1)).swapaxes(0, 1))
        coupling = np.maximum(self._cosines.max(axis=2).T, pooled)
        undoing = -np.einsum("klw,slw->skl", directions, _unit(steps)).min(axis=0)
        return Residuals(
            directions, sizes, np.linalg.norm(evidence.layer_sketches, axis=-1), coupling, undoing, known
        )

    def _regress(self, clients: list[str], sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the updates, and of the model's move over the last round and over the last few."""
        pasts = np.array([self._own.get(client, 0 * sketches[0]) for client in clients], np.float32)
        steps = self._models[-1] - np.array([self._models[0], self._models[-2:][0]])
        rows = np.concatenate([sketches, pasts, steps]).swapaxes(0, 1)
        basis = np.array(self._updates, np.float32).swapaxes(0, 1)
        gram = basis @ basis.mT + RIDGE * np.eye(len(self._updates), dtype=np.float32)
        rows = rows - np.linalg.solve(gram, basis @ rows.mT).mT @ basis
        now, before, steps = np.split(rows.swapaxes(0, 1), [len(clients), 2 * len(clients)])
        along = np.vecdot(now, before) / (np.vecdot(before, before) + OWN_RIDGE)
        return now - along[..., None] * before, steps

    def learn(self, renewed: np.ndarray, scores: np.ndarray | None) -> None:
        """`renewed` marks the updates that may join the background. `scores` are by update and layer."""
        others = self._partners + self._round
        for row in np.flatnonzero(~renewed):
            self._round[row].doubted = True
            # The first accomplice had nobody to be compared with, and must not explain the rest away.
            if scores is not None and scores[row].max() > TAINTING_SCORE:
                cosines = self._cosines[scores[row].argmax(), row]
                for column in np.flatnonzero(cosines[: len(self._partners)] > NEARLY * cosines.max()):
                    others[column].doubted = True
        self._recent += self._round

    def _age(self, number: int) -> None:
        waiting, lag = [], min(max(int(LAG_SHARE * number), LEAST_LAG), MOST_LAG)
        for at, entry in enumerate(self._recent, start=-len(self._recent)):
            if number - entry.number < (DOUBTED_LAG if entry.doubted else lag) and at >= -REMEMBERED:
                waiting.append(entry)
            elif not entry.doubted:
                self._updates.append(entry.sketch)
                self._own.pop(entry.client, None)
                self._own[entry.client] = entry.sketch
        self._recent, self._updates = waiting, self._updates[-BACKGROUND:]
        self._own = dict(list(self._own.items())[-REMEMBERED:])

    def state(self) -> dict[str, Any]:
        recent = [[getattr(entry, name) for entry in self._recent] for name in _Entry.__annotations__]
        return {
            "updates": np.array(self._updates),
            "own": [list(self._own), np.array(list(self._own.values()))],
            "recent": [np.array(c) if c and isinstance(c[0], np.ndarray) else c for c in recent],
            "models": np.array(self._models),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._updates, self._models = list(state["updates"]), list(state["models"])
        self._own = dict(zip(*state["own"], strict=True))
        self._recent = [_Entry(*fields) for fields in zip(*state["recent"], strict=True)]
