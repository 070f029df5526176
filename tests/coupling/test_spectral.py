import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, ortho_group

from fedcouple.coupling.spectral import split
from tests.support import generators


def test_a_case_worked_by_hand():
    # Groups around 0 and 12, with 4 and 2 members: 192 of the sum of squares lies between them, 6 within.
    found = split(np.array([[-1.0], [1], [-1], [1], [11], [13]]))
    assert (found.explained, found.share) == pytest.approx((192 / 198, 1 / 3))


@pytest.mark.parametrize("shape", [(10, 3), (20, 200), (50, 16)])
@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_p_values_of_one_gaussian_are_uniform(shape, decay):
    rng = np.random.default_rng(0)
    scales = decay ** np.arange(shape[1])
    p_values = [split(3 + scales * rng.normal(size=shape)).p_value for _ in range(300)]
    assert kstest(p_values, "uniform").statistic < 0.11


def test_two_populations_are_found_with_their_share():
    points = np.random.default_rng(0).normal(size=(50, 64))
    points[:15, 0] += 12
    found = split(points)
    assert found.p_value < 0.005
    assert found.share == 0.3


@given(generators, st.sampled_from([4, 30]), st.floats(1e-6, 1e6))
def test_rotation_scale_shift_and_order_change_nothing(rng, width, scale):
    points = rng.normal(size=(12, width))
    moved = scale * (rng.permutation(points) @ ortho_group.rvs(width, random_state=rng) + 5)
    assert split(moved).explained == pytest.approx(split(points).explained)


@pytest.mark.parametrize("points", [np.zeros((10, 4)), np.full((10, 40), 0.1, np.float32), np.eye(5)])
def test_equal_or_too_few_points_are_one_population(points):
    assert split(points).p_value == 1
