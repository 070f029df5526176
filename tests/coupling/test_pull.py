from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcouple.coupling.pull import class_pull
from tests.support import generators


def test_moving_a_quarter_of_the_way_is_a_pull_of_a_quarter():
    rows, update = np.array([[0.0, 0], [4, 0]]), np.array([[1.0, 7], [0, 0]])
    assert class_pull(rows, update).tolist() == [[0, 0.25], [0.25, 0]]
    assert class_pull(rows, -update)[0, 1] == -0.25


@given(generators, st.integers(2, 6), st.integers(1, 5))
def test_every_pair_follows_the_formula(rng, classes, inputs):
    rows, updates = rng.normal(size=(classes, inputs)), rng.normal(size=(3, classes, inputs))
    pull = class_pull(rows, updates)
    for s, t in permutations(range(classes), 2):
        gap = rows[s] - rows[t]
        assert pull[:, s, t] == pytest.approx(-(updates[:, s] - updates[:, t]) @ gap / (gap @ gap), rel=1e-5)


def test_equal_rows_have_no_pull():
    assert not class_pull(np.ones((3, 2)), np.arange(6.0).reshape(3, 2)).any()
