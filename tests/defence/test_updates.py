import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform

from tests.support import flattened, generators, nudged, updates_from_rows, updates_of

pytestmark = pytest.mark.usefixtures("storage")


@given(generators, st.integers(1, 6))
def test_every_view_is_the_models_minus_the_global_one(rng, count):
    base = {
        "long": rng.normal(size=(3, 3000)).astype(np.float32),
        "counter": np.array(3),
        "scalar": np.array(0.5, np.float32),
        "empty": np.zeros((0, 2), np.float32),
        "half": rng.normal(size=7).astype(np.float16),
    }
    models = [nudged(base, rng, 0.1) for _ in range(count)]
    updates = updates_of(base, models)
    expected = np.array([flattened(model) - flattened(base) for model in models])
    coefficients = rng.normal(size=count) * (rng.random(count) < 0.7)
    keep = np.arange(count) % 2 == 0

    def check(found, wanted):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)

    check(updates.matrix(), expected)
    check(updates.array("long", slice(1, None), slice(None, None, 7)), expected[1:, :9000:7])
    check(updates.array("half"), expected[:, -7:])
    check(updates.norms, np.linalg.norm(expected, axis=1))
    check(updates.combine(coefficients), coefficients @ expected)
    check(updates.gram(), expected @ expected.T)
    check(updates.subset(keep).matrix(), expected[keep])
    check(updates.subset(keep).norms, np.linalg.norm(expected[keep], axis=1))
    assert updates.subset(keep).clients == updates.clients[::2]


@pytest.mark.parametrize("spread", [1e-1, 1e-3, 1e-5, 1e-6])
@pytest.mark.parametrize("common", [0.0, 0.01, 1.0])
def test_distances_are_exact_for_close_updates(spread, common):
    rng = np.random.default_rng(0)
    base = {"values": rng.normal(size=20_000).astype(np.float32)}
    shared = base["values"] + common * rng.normal(size=20_000)
    models = (shared + spread * rng.normal(size=(8, 20_000))).astype(np.float32)
    found = updates_of(base, [{"values": model} for model in models]).squared_distances()
    # At worst the spread is a few float32 steps, and the rounding of the updates themselves shows.
    np.testing.assert_allclose(found, squareform(pdist(models, "sqeuclidean")), rtol=2e-3)


@given(generators)
def test_distances_are_exact_within_groups_within_groups(rng):
    rows = sum(
        scale * rng.normal(size=(groups, 500))[rng.integers(groups, size=12)]
        for scale, groups in [(100, 2), (1, 3), (1e-3, 12)]
    ).astype(np.float32)
    found = updates_from_rows(rows).squared_distances()
    np.testing.assert_allclose(found, squareform(pdist(rows, "sqeuclidean")), rtol=1e-3, atol=1e-9)


def test_norms_expose_what_is_not_finite():
    norms = updates_from_rows([[3, 4], [np.nan, 0], [np.inf, 0], [3e38, 3e38]]).norms
    assert norms[0] == 5
    assert not np.isfinite(norms[1:]).any()
