"""The λ-Coupling check that every strategy makes before it aggregates."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fedcouple.coupling.robust import middle
from fedcouple.coupling.spectral import split, top_scores
from fedcouple.defence.evidence import SKETCH_WIDTH, TINY, Evidence

WINDOW = 5  # rounds, as in the paper
LEVEL = 0.006
# The variance that a cut must explain where clients have no past, since skew makes clusters too.
DISTINCT = 0.9
FAMILIAR = 0.8  # the correlation from which the clients' changes only repeat how they have always differed
MEMORY, CLIENTS_REMEMBERED = 0.8, 200
ROWS_CHECKED = 2


@dataclass(frozen=True)
class Coupling:
    """Whether the recent updates form two populations. That alone does not say which one is poison."""

    coupled: bool
    p_value: float
    share: float  # the smaller population's share: the estimate of λ
    explained: float  # how much of the variance along the top eigenvector lies between the two
    row: int | None  # the class whose output row shows it best; None for the update as a whole
    updates: int  # in the window


class CouplingWatch:
    """Tests the whole updates, and the output rows that moved most, over the last few rounds.

    Honest clients with like data form clusters of their own. So each client is one point: how far its
    updates in the window lie from its earlier ones, or the updates themselves while most clients are new.
    """

    def __init__(self) -> None:
        self._past: dict[str, np.ndarray] = {}
        # For each round: its clients, their changes or else their first updates, and which had a past.
        self._window: deque[tuple[list[str], np.ndarray, np.ndarray]] = deque(maxlen=WINDOW)

    def check(self, evidence: Evidence) -> Coupling:
        self._add(evidence)
        clients = [client for entry in self._window for client in entry[0]]
        points, known = (np.concatenate([entry[part] for entry in self._window]) for part in (1, 2))
        names, places = np.unique(clients, return_inverse=True)
        by_change = 2 * len(set(places[known])) > places.max()
        points, places = points[known == by_change], places[known == by_change]
        points = _means(points, places)

        rows = points[:, SKETCH_WIDTH:].reshape(len(points), *evidence.row_sketches.shape[1:])
        moved_most = np.argsort(-np.einsum("kcw,kcw->c", rows, rows))[:ROWS_CHECKED].tolist()
        starts = {row: SKETCH_WIDTH + row * rows.shape[2] for row in moved_most}
        parts = {row: slice(at, at + rows.shape[2]) for row, at in starts.items()} | {
            None: slice(SKETCH_WIDTH)
        }
        splits = {row: split(points[:, part]) for row, part in parts.items()}
        row = max(splits, key=lambda row: (-splits[row].p_value, row is not None, splits[row].explained))
        p_value = min(1.0, splits[row].p_value * len(splits))
        coupled = p_value <= LEVEL and (
            self._is_new(names[places], points, parts[row]) if by_change else splits[row].explained > DISTINCT
        )
        return Coupling(
            coupled=bool(coupled),
            p_value=p_value,
            share=splits[row].share,
            explained=splits[row].explained,
            row=row,
            updates=len(clients),
        )

    def _is_new(self, senders: np.ndarray, changes: np.ndarray, part: slice) -> bool:
        """Sites that are alike also change alike. `changes` has a mean for each sender, in sorted order."""
        clients, counts = np.unique(senders, return_counts=True)
        pasts = np.array([self._past.get(client, 0 * changes[0]) for client in clients.tolist()])
        before_the_window = pasts - (1 - MEMORY) * counts[:, None] * changes
        now, before = (top_scores(points[:, part]) for points in (changes, before_the_window))
        return bool(abs(now @ before) <= FAMILIAR * np.linalg.norm(now) * np.linalg.norm(before))

    def _add(self, evidence: Evidence) -> None:
        clients = evidence.clients
        points = np.concatenate([evidence.sketch, evidence.row_sketches.reshape(len(clients), -1)], axis=1)
        if self._window and self._window[0][1].shape[1] != points.shape[1]:  # another model
            self._past.clear()
            self._window.clear()
        known = np.array([client in self._past for client in clients])
        # Updates shrink as training goes on, so a client is held against its past on the round's own scale.
        norms = evidence.norms
        scaled = points / (np.sqrt(norms * max(middle(norms), norms.max() / 100))[:, None] + TINY)
        before = np.array([self._past.pop(client, row) for client, row in zip(clients, scaled, strict=True)])
        self._window.append((list(clients), np.where(known[:, None], scaled - before, points), known))
        self._past.update(zip(clients, map(np.copy, MEMORY * before + (1 - MEMORY) * scaled), strict=True))
        for client in list(self._past)[: -max(CLIENTS_REMEMBERED, len(clients))]:
            del self._past[client]

    def state(self) -> dict[str, Any]:
        past = [list(self._past), np.array(list(self._past.values()))]
        return {"updates": [list(entry) for entry in self._window], "past": past}

    def restore(self, state: dict[str, Any]) -> None:
        """A checkpoint of version 0.2 or earlier names no clients, and starts a new window."""
        self._window = deque(map(tuple, state.get("updates", ())), maxlen=WINDOW)
        self._past = dict(zip(*state.get("past", ((), ())), strict=True))


def _means(points: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The mean of the points in each place."""
    order = np.argsort(places, kind="stable")
    _, starts, counts = np.unique(places[order], return_index=True, return_counts=True)
    gather = csr_array((np.repeat(1 / counts, counts).astype("f"), order, [*starts, len(order)]))
    return gather @ points
