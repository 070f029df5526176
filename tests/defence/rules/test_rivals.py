"""DnC, SignGuard, RFA, NNM and AlignIns."""

import numpy as np
import pytest
from scipy.optimize import minimize

from fedcouple.defence.rules.alignins import AlignInsRule, sign_agreement
from fedcouple.defence.rules.dnc import DnCRule, outlier_scores
from fedcouple.defence.rules.geometry import parameter_columns
from fedcouple.defence.rules.nnm import NNMRule
from fedcouple.defence.rules.rfa import RFARule
from fedcouple.defence.rules.signguard import SignGuardRule
from tests.support import apply_rule, nudged, small_model, updates_from_rows, updates_of

RULES = [DnCRule, SignGuardRule, RFARule, NNMRule, AlignInsRule]


def test_dnc_by_hand():
    # Centred, x is −3, −1, −1, 0, 5, and spreads more than y. The second lies far out, but along y.
    rows = np.array([[-2, 0], [0, 3.5], [0, -3.5], [1, 0], [6, 0]])
    assert outlier_scores(rows) == pytest.approx([9, 1, 1, 0, 25])
    aggregate, step = apply_rule(DnCRule(), updates_from_rows(rows))
    assert (aggregate.coefficients > 0).tolist() == [False, True, True, True, False]
    assert step == pytest.approx([1 / 3, 0])


def test_dnc_drops_what_any_draw_drops():
    rule = DnCRule(num_malicious_nodes=1, coordinates=1, draws=20)
    aggregate, _ = apply_rule(rule, updates_from_rows([[9, 0], [0, 9], [1, 1], [0, 0]]))
    assert aggregate.coefficients.tolist() == [0, 0, 0.5, 0.5]


def test_signguard_by_hand():
    # The norms are 2, 2, 4, 20, 0.1, 2 and 2, so the median is 2. The last two have the odd signs.
    usual, odd = np.array([1, 1, 1, -1]), np.array([-1, -1, -1, -1])
    rows = [usual, usual[::-1], 2 * usual, 10 * usual, usual / 20, odd, odd]
    aggregate, step = apply_rule(SignGuardRule(coordinates=1), updates_from_rows(rows))
    assert aggregate.coefficients == pytest.approx([1 / 3, 1 / 3, 1 / 6, 0, 0, 0, 0])
    assert step == pytest.approx([1 / 3, 1, 1, -1 / 3])


def test_rfa_by_hand():
    # The mean is 4, at distances 4, 2 and 6, so the weights become 3 : 6 : 2.
    _, step = apply_rule(RFARule(iterations=1), updates_from_rows([[0], [2], [10]]))
    assert step == pytest.approx([32 / 11])


def test_rfa_tends_to_the_weighted_geometric_median():
    rows, weights = np.random.default_rng(0).normal(size=(7, 3)), np.arange(1, 8)
    best = minimize(lambda point: weights @ np.linalg.norm(rows - point, axis=1), np.zeros(3)).x
    _, step = apply_rule(RFARule(iterations=200), updates_from_rows(rows), weights)
    assert step == pytest.approx(best, abs=1e-3)


def test_nnm_by_hand(storage):
    # With f = 1, the first three become the mean of 0, 3 and 6, and the last the mean of 3, 6 and 90.
    aggregate, step = apply_rule(NNMRule(), updates_from_rows([[0], [3], [6], [90]]))
    assert step == pytest.approx([3])
    assert aggregate.coefficients == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0])


def test_alignins_by_hand():
    # The model lies along the last axis. The cosines are 0, 0, 0, 0 and 0.8, with σ = 0.32.
    rows = np.array([[4, 3, 0, 0], [8, 6, 0, 0], [12, 9, 0, 0], [-4, 3, 0, 0], [3, 0, 0, 4]], np.float32)
    assert sign_agreement(rows, 0.5).tolist() == [1, 1, 1, 0.5, 1]
    base = np.array([0, 0, 0, 1], np.float32)
    updates = updates_of({"values": base}, [{"values": base + row} for row in rows])
    aggregate, step = apply_rule(AlignInsRule(top=0.5), updates)
    assert aggregate.coefficients == pytest.approx([1 / 3, 1 / 3, 2 / 9, 0, 0])  # clipped to 10
    assert step == pytest.approx([20 / 3, 5, 0, 0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_equal_updates_are_the_step(rule, count):
    for row in ([1, -2, 0], [0, 0, 0]):
        assert apply_rule(rule(), updates_from_rows([row] * count))[1] == pytest.approx(row)


@pytest.mark.parametrize("rule", [DnCRule, NNMRule])
def test_too_few_updates_for_the_given_f_leave_the_model_alone(rule):
    with pytest.raises(ValueError, match="num_malicious_nodes=3"):
        rule(num_malicious_nodes=3).check_seats(3)
    assert not apply_rule(rule(num_malicious_nodes=3), updates_from_rows(np.eye(3)))[0].coefficients.any()


def test_chosen_columns_skip_running_statistics(storage):
    base, rng = small_model(), np.random.default_rng(0)
    models = [nudged(base, rng) for _ in range(3)]
    names = [name for name in base if name.endswith(("weight", "bias"))]
    whole = np.array([np.concatenate([(m[name] - base[name]).ravel() for name in names]) for m in models])
    chosen, updates = np.sort(rng.choice(whole.shape[1], 30, replace=False)), updates_of(base, models)
    np.testing.assert_array_equal(parameter_columns(updates), whole)
    np.testing.assert_array_equal(parameter_columns(updates, chosen), whole[:, chosen])
