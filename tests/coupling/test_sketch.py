import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcouple.coupling.sketch import fold, project_rows
from tests.support import generators

each_sketch = pytest.mark.parametrize("sketch", [fold, project_rows])


@each_sketch
@given(rng=generators, length=st.integers(1, 300))
def test_a_sketch_is_linear(sketch, rng, length):
    a, b = rng.normal(size=(2, 3, length))
    assert sketch(2 * a - b, 16) == pytest.approx(2 * sketch(a, 16) - sketch(b, 16))


@each_sketch
@pytest.mark.parametrize("length", [5, 64, 100])
def test_every_value_counts_once(sketch, length):
    assert np.linalg.norm(sketch(np.eye(length), 16), axis=1) == pytest.approx(1)


@each_sketch
def test_inner_products_are_kept_on_average(sketch):
    a, noise = np.random.default_rng(0).normal(size=(2, 400, 1000))
    b = 0.5 * a + noise
    assert np.vecdot(sketch(a, 64), sketch(b, 64)).mean() == pytest.approx(np.vecdot(a, b).mean(), rel=0.05)


def test_salts_give_unrelated_sketches():
    vectors = np.random.default_rng(0).normal(size=(200, 1024))
    assert abs(np.vecdot(fold(vectors, 64, salt=1), fold(vectors, 64, salt=2)).mean()) < 0.1 * 1024
