import numpy as np
import pytest

from fedcouple.errors import FedcoupleError
from fedcouple.tasks import limits
from fedcouple.tasks.loading import load_site, load_task

X = np.arange(8.0).reshape(4, 2)
Y = np.array([0, 1, 1, 0])
EXPECTED = [(0, [0, 1]), (0, [6, 7]), (1, [2, 3]), (1, [4, 5])]


@pytest.fixture
def npz(tmp_path, data):
    def save(name="set", **arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return data(tmp_path / f"{name}.npz")

    return save


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"X": X, "y": Y}, ("0", "1")),
        ({"data": X, "target": Y * 8.0 + 2}, ("2", "10")),
        ({"x": X, "y": Y[:, None].astype(bool)}, ("0", "1")),
        ({"x": X, "y": np.eye(2)[Y]}, ("0", "1")),
        ({"inputs": X, "labels": np.array([b"no", b"yes"])[Y]}, ("no", "yes")),
        ({"x": X, "y": Y, "classes": ["well", "ill", "unseen"]}, ("well", "ill", "unseen")),
    ],
)
def test_usual_spellings(npz, rows, arrays, classes):
    task = load_task(npz(**arrays))
    assert task.schema.classes == classes
    assert (task.train.inputs.dtype, task.train.labels.dtype) == (np.float32, np.int64)
    assert rows(task.train, task.test) == EXPECTED


@pytest.mark.parametrize(("axes", "channels"), [((0, 1, 2, 3), 3), ((0, 2, 3, 1), 3), ((0, 2, 3, 1), 1)])
def test_images_get_their_channels_first(npz, axes, channels):
    images = np.random.default_rng(0).integers(0, 256, (4, channels, 5, 6))
    saved = images.transpose(axes).squeeze()
    task = load_task(npz(x_train=saved, y_train=Y, test_images=saved[:1], test_labels=Y[:1]))
    assert task.train.inputs.dtype == np.uint8
    assert (task.train.inputs.tolist(), len(task.test)) == (images.tolist(), 1)


def test_a_site_with_its_own_order_of_classes(npz):
    schema = load_task(npz(x=X, y=Y, classes=["cat", "dog"])).schema
    assert load_site(npz("site", x=X, y=Y, classes=["Dog", "Cat"]), schema).labels.tolist() == [1, 0, 0, 1]


def test_a_site_whose_pixels_have_another_range_is_refused(npz):
    images = np.full((4, 5, 5), 255, np.uint8)
    schema = load_task(npz(x=images, y=Y)).schema
    with pytest.raises(FedcoupleError, match=r"site.npz: its examples are numbers .* 8-bit images"):
        load_site(npz("site", x=images / 255, y=Y), schema)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "expected the arrays x and y.*found a, b"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "expected the arrays"),
        ({"x": X, "y": Y[:3]}, "4 inputs have 3 labels"),
        ({"x": X, "y": Y.astype(object)}, "'y' is not an array.*Python objects"),
        ({"x": X.astype(str), "y": Y}, "inputs must be numbers"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, "row 2: an input is NaN"),
        ({"x": X * 1e300, "y": Y}, "row 0: .* too large"),
        ({"x": X, "y": Y / 2}, "row 1: the label 0.5 is not a whole number"),
        ({"x": X, "y": Y + 1, "classes": ["a", "b"]}, "row 1: the label 2 is not an index"),
        ({"x": X, "y": Y, "classes": ["a", "a"]}, "a name twice"),
        ({"x": X, "y": X}, "neither a list nor one-hot"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y + 1}, r"\(test\), row 1: unknown class '2'"),
        ({"x": np.zeros(30_003), "y": np.arange(30_003) // 3}, "10,001 classes exceed"),
    ],
)
def test_wrong_arrays(npz, arrays, message):
    with pytest.raises(FedcoupleError, match=rf"set\.npz.*{message}"):
        load_task(npz(**arrays))


def test_a_cut_or_oversized_archive(npz, tmp_path, monkeypatch):
    settings = npz(x=X, y=Y)
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 100)
    with pytest.raises(FedcoupleError, match="unpacked bytes exceed"):
        load_task(settings)
    (tmp_path / "set.npz").write_bytes((tmp_path / "set.npz").read_bytes()[:200])
    with pytest.raises(FedcoupleError, match="cut short"):
        load_task(settings)


def function(tmp_path, expression):
    file = tmp_path / f"{tmp_path.name}.py"
    file.write_text(f"def data(path):\n    return {expression}\n")
    return f"{file}:data"


def test_a_function_is_called_with_each_path(tmp_path, data):
    name = function(tmp_path, "[[1], [2]], list(path.name)")
    task = load_task(data("ab", name=name, test_path="bb"))
    assert (task.train.labels.tolist(), task.test.labels.tolist()) == ([0, 1], [1, 1])
    assert load_site(data("ba", name=name), task.schema).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("None", r"must return \(x, y\) or a dict"),
        ("([1], [0]), ([1], [0])", r"must return \(x, y\) or a dict"),
        ("[[1], [1, 2]], [0, 1]", "'x' is not an array"),
        ("path.name", "raised AttributeError"),
    ],
)
def test_a_wrong_function(tmp_path, data, expression, message):
    with pytest.raises(FedcoupleError, match=message):
        load_task(data(name=function(tmp_path, expression)))


def test_time_stamps_are_centred_before_they_are_narrowed(npz):
    stamps = X.astype(np.int64) + np.array([1767225600000, 0])
    schema = load_task(npz(x=stamps, y=Y)).schema
    assert load_site(npz("site", x=stamps[2:], y=Y[2:]), schema).inputs.tolist() == [[4, 5], [6, 7]]
