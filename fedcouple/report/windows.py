"""The paper's PCA and KMeans views and the pull matrices, for windows of a few rounds."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import sklearn.cluster  # noqa: F401  (a library's threads can be limited only once it is loaded)
from threadpoolctl import threadpool_limits

from fedcouple.coupling.clusters import project, two_means
from fedcouple.defence.evidence import Evidence
from fedcouple.defence.watch import WINDOW
from fedcouple.report.record import Record

# For a whole page: each view costs a KMeans run, and each point some bytes.
MAX_VIEWS, MAX_POINTS, MAX_WINDOWS = 240, 120_000, 40
WHOLE = -1  # in place of a class: the whole update
SCALE = 999  # coordinates and pulls are stored as whole numbers up to this

_Rounds = Sequence[tuple[int, Evidence]]


def _window_of(record: Record, number: int) -> int:
    """Windows are counted from the attack's first round, so that none straddles it."""
    return (number - (record.onset or 1)) // WINDOW


def _plan(record: Record, shown: list[int], share: float) -> dict[int, list[int]]:
    """The classes to draw for each window, as many as fit. The first is the one that the page opens on."""
    windows = sorted({_window_of(record, number) for number in record.audit.replay})
    key = [w for w in ([0, -1] if record.onset else []) if w in windows] + windows[-1:]
    spaced = windows[:: -(-len(windows) // max(1, int(MAX_WINDOWS * share)))]
    flipped = [c for flip in record.flips[:2] for c in flip if c in shown]
    focus, everything = [*flipped, WHOLE], [WHOLE, *shown]
    wishes = [
        (window, c)
        for some, classes in (
            (key, focus),
            (key[:1], shown),
            (spaced, focus[:1]),
            (key, shown),
            (spaced, focus),
        )
        for window in some
        for c in classes
    ]
    wishes += [(window, c) for window in reversed(spaced) for c in everything]
    points = WINDOW * max(map(len, record.audit.replay.values()))
    plan: dict[int, list[int]] = {}
    for window, c in list(dict.fromkeys(wishes))[: max(1, int(share * min(MAX_VIEWS, MAX_POINTS / points)))]:
        plan.setdefault(window, []).append(c)
    return plan


def _whole_numbers(values: np.ndarray, largest: float) -> list[Any]:
    return np.rint(values * (SCALE / (largest or 1))).astype(int).tolist()


def _view(rounds: _Rounds, c: int) -> dict[str, Any]:
    rows = [evidence.sketch if c == WHOLE else evidence.row_sketches[:, c] for _, evidence in rounds]
    points = project(np.concatenate(rows))
    largest = float(np.abs(points).max())
    x, y = _whole_numbers(points.T, largest)
    return {"x": x, "y": y, "unit": largest / SCALE, "cluster": "".join(map(str, two_means(points)))}


def _mean_pull(
    updates: Sequence[tuple[np.ndarray, np.ndarray]], shown: list[int], classes: int
) -> np.ndarray:
    """From each update's shortlist and pulls. A pair that an update hardly moved counts as 0."""
    place = np.full(classes, len(shown))
    place[shown] = range(len(shown))
    total = np.zeros((len(shown) + 1,) * 2)
    for shortlist, pull in updates:
        total[np.ix_(place[shortlist], place[shortlist])] += pull
    return total[:-1, :-1] / len(updates)


def _pulls(record: Record, rounds: _Rounds, shown: list[int]) -> dict[str, Any]:
    groups: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for number, evidence in rounds:
        for client, shortlist, pull in zip(evidence.clients, evidence.shortlist, evidence.pull, strict=True):
            groups.setdefault("named" if record.is_named(client, number) else "others", []).append(
                (shortlist, pull)
            )
    means = {group: _mean_pull(updates, shown, rounds[0][1].classes) for group, updates in groups.items()}
    largest = max(float(np.abs(mean).max()) for mean in means.values())
    below = np.tril_indices(len(shown), k=-1)  # pull is symmetric
    return {
        "unit": largest / SCALE,
        "groups": {group: _whole_numbers(mean[below], largest) for group, mean in means.items()},
    }


def _replayed(record: Record) -> Iterator[tuple[int, Evidence]]:
    replay = record.audit.replay
    evidence = record.folder.evidence(since=min(replay), until=max(replay), skip_damaged=True)
    return (entry for entry in evidence if entry[0] in replay)


def _windows(record: Record) -> Iterator[tuple[int, _Rounds]]:
    for window, rounds in groupby(_replayed(record), key=lambda entry: _window_of(record, entry[0])):
        yield window, list(rounds)


def window_views(record: Record, clients: Sequence[str], share: float) -> dict[str, Any] | None:
    """`share` is this run's part of the page. Clients are given by their place in `clients`."""
    if not record.audit.replay:
        return None
    is_regression = record.folder.settings().get("data", {}).get("task") == "regression"
    total = 0 if is_regression else next(_replayed(record))[1].classes
    shown = record.classes_shown(total)
    plan, place = _plan(record, shown, share), {client: at for at, client in enumerate(clients)}
    first = next(iter(plan))
    with threadpool_limits(1):  # on so few points, threads only wait for each other
        windows = [
            {
                "opens": window == first,
                "rounds": [number for number, evidence in rounds for _ in evidence.clients],
                "clients": [place[client] for _, evidence in rounds for client in evidence.clients],
                "views": {c: _view(rounds, c) for c in plan[window]},
                "pull": _pulls(record, rounds, shown) if shown else None,
            }
            for window, rounds in _windows(record)
            if window in plan
        ]
    classes = [{"index": c, "name": record.name_of(c)} for c in shown]
    return {"classes": classes, "total": total, "opens": plan[first][0], "windows": windows}
