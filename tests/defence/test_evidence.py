import numpy as np
import pytest

from fedcouple.coupling.pull import class_pull
from fedcouple.defence.evidence import Observer
from fedcouple.defence.head import find_head
from tests.support import nudged, small_model, updates_of

pytestmark = pytest.mark.usefixtures("storage")


def observe(base, models):
    updates = updates_of(base, models)
    return Observer(updates.layout, find_head(updates.layout), 0).observe(updates, updates.norms, 10)


def test_the_output_layer_is_measured_exactly():
    base, rng = small_model(), np.random.default_rng(0)
    models = [nudged(base, rng) for _ in range(3)]
    moved = np.array([model["out.weight"] - base["out.weight"] for model in models])
    evidence = observe(base, models)
    np.testing.assert_allclose(evidence.pull, class_pull(base["out.weight"], moved), atol=1e-6)
    np.testing.assert_allclose(evidence.head_norms, np.linalg.norm(moved, axis=(1, 2)), rtol=1e-5)
    np.testing.assert_array_equal(evidence.rise, [model["out.bias"] - base["out.bias"] for model in models])


def test_with_many_classes_the_flipped_pair_is_shortlisted():
    base = small_model(classes=300)
    model = nudged(base, np.random.default_rng(0), 1e-3)
    model["out.weight"][17] += 0.3 * (base["out.weight"][250] - base["out.weight"][17])
    model["out.weight"][250] += 0.3 * (base["out.weight"][17] - base["out.weight"][250])
    evidence = observe(base, [model])
    pair = np.unravel_index(evidence.pull[0].argmax(), evidence.pull[0].shape)
    assert sorted(evidence.shortlist[0, list(pair)]) == [17, 250]
    assert evidence.pull.max() == pytest.approx(0.6, abs=0.01)
