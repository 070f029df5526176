import numpy as np
import pytest

from fedcouple.defence.evidence import Observer
from fedcouple.defence.head import find_head
from fedcouple.defence.watch import WINDOW, CouplingWatch
from tests.support import updates_of

CLASSES, INPUTS = 6, 80
BASE = {"out.weight": np.random.default_rng(0).normal(size=(CLASSES, INPUTS)).astype(np.float32)}
LAYOUT = updates_of(BASE, []).layout
OBSERVER = Observer(LAYOUT, find_head(LAYOUT), 0)
DIRECTION = np.random.default_rng(1).normal(size=(CLASSES, INPUTS))

NOISES = {
    "isotropic": lambda rng, shape: rng.normal(size=shape),
    "uneven rows": lambda rng, shape: rng.normal(size=shape) * 3.0 ** -np.arange(CLASSES)[:, None],
    "uneven inputs": lambda rng, shape: rng.normal(size=shape) * 0.7 ** np.arange(INPUTS),
    "one direction": lambda rng, shape: (
        rng.normal(size=shape) + 5 * rng.normal(size=(shape[0], 1, 1)) * DIRECTION
    ),
    "common drift": lambda rng, shape: rng.normal(size=shape) + 5 * DIRECTION,
}


def check(watch, moves, first=0):
    models = [{"out.weight": BASE["out.weight"] + move} for move in moves.astype(np.float32)]
    updates = updates_of(BASE, models, [f"client-{first + index}" for index in range(len(models))])
    return watch.check(OBSERVER.observe(updates, updates.norms, 100))


@pytest.mark.parametrize("count", [10, 50])
@pytest.mark.parametrize("noise", NOISES)
def test_pure_noise_fires_in_at_most_one_window_of_twenty(noise, count):
    rng = np.random.default_rng(count)
    fired = [check(CouplingWatch(), NOISES[noise](rng, (count, CLASSES, INPUTS))).coupled for _ in range(300)]
    assert np.mean(fired) <= 0.05


@pytest.mark.parametrize(
    ("poisoned", "returning"), [(2, False), (3, False), (5, False), (3, True), (5, True)]
)
def test_a_shift_in_one_row_is_found_with_its_row_and_share(poisoned, returning):
    rng, rows = np.random.default_rng(0), []
    for _ in range(10):
        watch = CouplingWatch()
        for number in range(2 * WINDOW):
            moves = rng.normal(size=(10, CLASSES, INPUTS))
            moves[:poisoned, 2] += 1.5 * DIRECTION[2] * (number >= WINDOW)
            found = check(watch, moves, first=0 if returning else 10 * number)
        assert (found.coupled, found.share) == (True, poisoned / 10)
        rows.append(found.row)
    assert rows.count(2) >= 7  # the whole update can show it as well
    assert set(rows) <= {2, None}


def test_two_kinds_of_site_that_have_always_differed_are_not_coupled():
    rng, watch = np.random.default_rng(0), CouplingWatch()
    moves = rng.normal(size=(100, 10, CLASSES, INPUTS))
    moves[:, :4, 2] += 3 * DIRECTION[2]
    assert np.mean([check(watch, each).coupled for each in moves]) <= 0.05


def test_two_kinds_of_site_that_each_keep_drifting_are_not_coupled():
    rng, watch = np.random.default_rng(0), CouplingWatch()
    moves = rng.normal(size=(20, 10, CLASSES, INPUTS))
    moves[:, :3, 2] += 3 * DIRECTION[2] + np.arange(20)[:, None, None] * DIRECTION[3]
    assert not any([check(watch, each).coupled for each in moves][WINDOW:])


def test_old_rounds_leave_the_window():
    rng, watch = np.random.default_rng(0), CouplingWatch()
    moves = rng.normal(size=(WINDOW + 1, 10, CLASSES, INPUTS))
    moves[0, :5] += 10
    *_, last_with_poison, first_without = [check(watch, each, 10 * n) for n, each in enumerate(moves)]
    assert last_with_poison.coupled and not first_without.coupled
    assert first_without.updates == 10 * WINDOW
