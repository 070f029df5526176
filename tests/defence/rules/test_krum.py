import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcouple.defence.rules.krum import KrumRule
from tests.support import apply_rule, generators, updates_from_rows


def test_a_case_worked_by_hand():
    # On the two nearest neighbours the scores are 10, 5, 13, 52 and 1,378.
    updates = updates_from_rows([[0], [1], [3], [7], [31]])
    assert apply_rule(KrumRule(num_malicious_nodes=1), updates)[1] == [1]
    multi = KrumRule(num_malicious_nodes=1, num_nodes_to_select=3)
    assert apply_rule(multi, updates, weights=[2, 1, 1, 1, 1])[1] == [1]


@given(generators, st.integers(0, 4), st.integers(1, 8), st.sampled_from([1, 1e-3, 1e-6]))
def test_it_selects_as_brute_force_does(storage, rng, malicious, select, spread):
    rows = (rng.normal(size=50) + spread * rng.normal(size=(8, 50))).astype(np.float32)
    exact = rows.astype(float)
    scores = [
        sum(sorted(np.sum((a - b) ** 2) for j, b in enumerate(exact) if j != i)[: 8 - malicious - 2])
        for i, a in enumerate(exact)
    ]
    rule = KrumRule(num_malicious_nodes=malicious, num_nodes_to_select=select)
    aggregate, _ = apply_rule(rule, updates_from_rows(rows))
    assert set(np.flatnonzero(aggregate.coefficients)) == set(np.argsort(scores, kind="stable")[:select])


def test_it_refuses_a_round_with_no_neighbours():
    rule = KrumRule(num_malicious_nodes=3)
    rule.check_seats(6)
    with pytest.raises(ValueError, match="at least 6 updates a round, not 5"):
        rule.check_seats(5)
    aggregate, _ = apply_rule(rule, updates_from_rows(np.eye(5)))
    assert not aggregate.coefficients.any()
    assert "K − f − 2" in aggregate.reason


@pytest.mark.parametrize(("count", "void"), [(8, True), (9, False)])
def test_it_says_when_its_guarantee_is_void(count, void):
    aggregate, _ = apply_rule(KrumRule(num_malicious_nodes=3), updates_from_rows(np.eye(count)))
    assert ("void" in aggregate.notice) == void
    assert aggregate.coefficients.sum() == 1
