import numpy as np
import pytest

from fedcouple.defence.layers import LayerSketcher, group_layers
from fedcouple.defence.layout import Layout
from tests.support import updates_of

pytestmark = pytest.mark.usefixtures("storage")

SHAPES = {
    "conv.weight": (8, 3, 5, 5),
    "norm.weight": (8,),
    "norm.running_mean": (8,),
    "norm.running_var": (8,),
    "hidden.weight": (64, 300),
    "hidden.bias": (64,),
    "out.weight": (4, 64),
}
BASE = {name: np.ones(shape, "f") for name, shape in SHAPES.items()}


def sketches(moves, secret=0):
    updates = updates_of(BASE, [{name: BASE[name] + move.get(name, 0) for name in BASE} for move in moves])
    return LayerSketcher(updates.layout, secret).sketch(updates)[0]


def test_vectors_go_with_their_matrix_and_running_statistics_stand_apart():
    assert group_layers(Layout(BASE)) == {
        "conv.weight": ["conv.weight", "norm.weight"],
        "hidden.weight": ["hidden.weight", "hidden.bias"],
        "out.weight": ["out.weight"],
        "running statistics": ["norm.running_mean", "norm.running_var"],
    }
    deep = Layout({f"block{depth}": np.ones((2, 2), "f") for depth in range(9)})
    assert list(group_layers(deep)) == [f"block{a} to block{b}" for a, b in [(0, 2), (3, 4), (5, 6), (7, 8)]]


@pytest.mark.parametrize("name", SHAPES)
def test_no_value_escapes_the_sketch(name):
    size = BASE[name].size
    places = {0, size - 1, *np.random.default_rng(0).integers(size, size=30).tolist()}
    moves = [{name: (np.arange(size) == place).astype("f").reshape(SHAPES[name])} for place in places]
    np.testing.assert_allclose(np.linalg.norm(sketches(moves), axis=(1, 2)), 1, atol=1e-4)


def test_cosines_are_kept():
    shared, *own = np.random.default_rng(0).normal(size=(3, 64, 300)).astype("f")
    one, other = sketches([{"hidden.weight": shared + each} for each in own])[:, 1]
    assert one @ other / np.linalg.norm(one) / np.linalg.norm(other) == pytest.approx(0.5, abs=0.1)


def test_what_cancels_under_one_secret_shows_under_another():
    units = np.eye(600, 64 * 300, dtype="f").reshape(600, 64, 300)
    columns = sketches([{"hidden.weight": unit} for unit in units])[:, 1]
    products = np.triu(columns @ columns.T, k=1)
    one, other = np.unravel_index(np.abs(products).argmax(), products.shape)
    hidden = [{"hidden.weight": units[one] - products[one, other] * units[other]}]
    assert np.abs(sketches(hidden)).max() < 1e-4
    assert np.mean([np.linalg.norm(sketches(hidden, secret)) > 1 for secret in range(1, 21)]) >= 0.9
