import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import median_abs_deviation

from fedcouple.coupling.robust import centre_and_spread
from tests.support import generators


@given(generators, st.integers(1, 12))
def test_centre_and_spread_match_scipy(rng, count):
    values = rng.normal(size=(count, 3))
    centre, spread = centre_and_spread(values)
    assert centre == pytest.approx(np.median(values, axis=0))
    assert spread == pytest.approx(median_abs_deviation(values, scale="normal"), rel=1e-4)
