import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from fedcouple.defence.rules.bulyan import BulyanRule, nearest_to_median
from fedcouple.defence.rules.median import MedianRule, TrimmedMeanRule
from fedcouple.defence.rules.ranks import NETWORK_UP_TO, sorted_columns
from tests.support import apply_rule, generators, updates_from_rows


@pytest.mark.parametrize("count", range(1, NETWORK_UP_TO + 2))
def test_columns_come_out_sorted(count):
    block = np.random.default_rng(count).normal(size=(count, 3000))
    np.testing.assert_array_equal(sorted_columns(block), np.sort(block, axis=0))


def test_median_by_hand():
    aggregate, step = apply_rule(
        MedianRule(), updates_from_rows([[1, 5, 2, 0], [2, 4, 3, 1], [90, 99, 9, 7]])
    )
    assert step.tolist() == [2, 5, 3, 1]
    assert aggregate.coefficients.tolist() == [0.25, 0.75, 0]


def test_trimmed_mean_by_hand():
    aggregate, step = apply_rule(
        TrimmedMeanRule(), updates_from_rows([[1, 9], [2, 0], [3, 1], [7, 2], [50, 90]])
    )
    assert step.tolist() == [4, 4]
    assert aggregate.coefficients * 6 == pytest.approx([1, 1, 2, 2, 0])


def test_bulyan_by_hand():
    # Krum picks the first five. Their median is 3, and the three nearest to it are 0, 1 and 3.
    rows = [[0], [1], [3], [6.5], [10], [100], [-200]]
    aggregate, step = apply_rule(BulyanRule(num_malicious_nodes=1), updates_from_rows(rows))
    assert step == pytest.approx([4 / 3])
    assert aggregate.coefficients * 3 == pytest.approx([1, 1, 1, 0, 0, 0, 0])


@given(generators, st.integers(1, 12), st.floats(0, 0.49))
def test_step_and_shares_match_brute_force_with_ties(storage, rng, count, beta):
    rows = rng.integers(-2, 3, size=(count, 20)).astype(float)
    cut, expected = int(beta * count), np.zeros(count)
    for column in rows.T:
        for value in sorted(column)[cut : count - cut]:
            expected += (column == value) / np.sum(column == value)
    aggregate, step = apply_rule(TrimmedMeanRule(beta=beta), updates_from_rows(rows))
    assert step == pytest.approx(trim_mean(rows, beta), abs=1e-6)
    assert aggregate.coefficients == pytest.approx(expected / expected.sum())


def test_a_long_median_matches_numpy(storage):
    rows = np.random.default_rng(0).normal(size=(10, 30_000)).astype(np.float32)
    np.testing.assert_array_equal(
        apply_rule(MedianRule(), updates_from_rows(rows))[1], np.median(rows, axis=0)
    )


@given(generators, st.integers(3, 12), st.integers(3, 12))
def test_nearest_to_median_matches_brute_force(rng, count, wanted):
    ordered, wanted = np.sort(rng.normal(size=(count, 30)), axis=0), min(wanted, count)
    nearest = np.argsort(np.abs(ordered - np.median(ordered, axis=0)), axis=0)[:wanted]
    expected = np.sort(np.take_along_axis(ordered, nearest, axis=0), axis=0)
    np.testing.assert_array_equal(nearest_to_median(ordered, wanted), expected)


@pytest.mark.parametrize(("count", "dropped"), [(6, 0), (7, 2), (10, 2), (11, 4)])
def test_bulyan_by_default_allows_for_as_many_attackers_as_it_can(count, dropped):
    rows = np.random.default_rng(0).normal(size=(count, 200))
    aggregate, _ = apply_rule(BulyanRule(), updates_from_rows(rows))
    assert np.sum(aggregate.coefficients == 0) == dropped
    assert bool(aggregate.notice) == (not dropped)


def test_bulyan_refuses_too_few_updates():
    rule = BulyanRule(num_malicious_nodes=2)
    with pytest.raises(ValueError, match="at least 11 updates a round, not 10"):
        rule.check_seats(10)
    assert not apply_rule(rule, updates_from_rows(np.eye(10)))[0].coefficients.any()
