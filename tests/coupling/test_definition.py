import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcouple.coupling.definition import separation
from tests.support import generators


def test_a_case_worked_by_hand():
    # The mean is (2, 0), so the distances along x are 3, 1, 3, 1 for the honest and 8 for the poisoned.
    found = separation([[-1, 0], [1, 0], [-1, 0], [1, 0], [10, 0]], [0, 0, 0, 0, 1])
    assert np.abs(found.direction) == pytest.approx([1, 0])
    assert (found.share, found.threshold) == pytest.approx((0.2, 5.5))
    assert (found.honest_tail, found.poisoned_tail) == (0, 0)
    assert (found.gap, found.required_gap) == pytest.approx((100, 6 * 1 / 0.2))
    assert found.coupled and found.theorem_applies


def test_poison_at_the_centre_is_not_coupled():
    found = separation([[-2], [2], [-3], [3], [0]], [0, 0, 0, 0, 1])
    assert not found.coupled and not found.theorem_applies


def test_the_definition_needs_a_poisoned_minority():
    found = separation([[0], [0.1], [10], [10.1], [10.2]], [0, 0, 1, 1, 1])
    assert found.gap > found.required_gap
    assert not found.coupled and not found.theorem_applies


@pytest.mark.parametrize("label", [False, True])
def test_one_kind_of_update_is_refused(label):
    with pytest.raises(ValueError, match="both honest and poisoned"):
        separation(np.eye(3), [label] * 3)


@given(generators, st.integers(1, 9), st.floats(0, 8))
def test_it_finds_the_best_threshold_on_the_top_eigenvector(rng, poisoned_count, shift):
    poisoned = np.arange(20) < poisoned_count
    updates = rng.normal(size=(20, 5)) + shift * poisoned[:, None] * np.eye(5)[0]
    top = np.linalg.eigh(np.cov(updates.T))[1][:, -1]
    distance = np.abs((updates - updates.mean(axis=0)) @ top)

    def tails(threshold):
        return np.mean(distance[~poisoned] > threshold), np.mean(distance[poisoned] < threshold)

    best = min(max(tails(threshold)) for threshold in distance + 1e-9)
    found = separation(updates, poisoned)
    assert abs(found.direction @ top) == pytest.approx(1)
    assert (found.honest_tail, found.poisoned_tail) == pytest.approx(tails(found.threshold))
    assert max(found.honest_tail, found.poisoned_tail) == pytest.approx(best)
    assert found.coupled == (best < poisoned.mean())
