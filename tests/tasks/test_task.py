import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from fedcouple.errors import FedcoupleError
from fedcouple.tasks.holdout import hold_out
from fedcouple.tasks.task import Examples, Schema, standardised

SCHEMA = Schema(("Ankle boot", "automobile", "A", "a"), (2, 1, 2), offset=(1.0, 2.0), scale=(2.0, 4.0))


def test_schema_survives_json():
    table = Schema(
        ("ja", "né"), (3,), (0.1,), (1 / 3,), label="y", columns=("a", "b"), categories=((), ("u", "v"))
    )
    assert Schema.from_json(table.to_json()) == table


def test_features_scale_each_channel_of_a_copy():
    inputs = np.float32([[[[1, 3]], [[2, 10]]]])
    features = SCHEMA.features(inputs)
    assert features.dtype == np.float32
    assert features.tolist() == [[[[0, 1]], [[0, 2]]]]
    assert inputs.ravel().tolist() == [1, 3, 2, 10]


@pytest.mark.parametrize(("ref", "index"), [("ankle_BOOT", 0), ("car", 1), ("A", 2), ("a", 3), (3, 3)])
def test_class_index(ref, index):
    assert SCHEMA.class_index(ref) == index


@pytest.mark.parametrize("ref", ["boot", 4, -1])
def test_unknown_class_lists_the_classes(ref):
    with pytest.raises(FedcoupleError, match="0 = Ankle boot, 1 = automobile"):
        SCHEMA.class_index(ref)


def test_standardising_agrees_with_scikit_learn():
    inputs = np.random.default_rng(0).normal([5, -100, 0.1], [2, 30, 0], (400_000, 3)).astype(np.float32)
    features = standardised(Schema(("a", "b"), (3,)), inputs).features(inputs)
    np.testing.assert_allclose(features, StandardScaler().fit_transform(inputs.astype(float)), atol=1e-4)


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(2, 60), min_size=2, max_size=8))
def test_holdout_takes_a_quarter_of_each_class_and_loses_nothing(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    train, test = hold_out(Examples(np.arange(len(labels)), labels))
    assert sorted([*train.inputs, *test.inputs]) == list(range(len(labels)))
    assert (labels[test.inputs] == test.labels).all()
    assert len(test) == -(-len(labels) // 4)
    assert np.abs(np.bincount(test.labels, minlength=len(counts)) - np.array(counts) / 4).max() < 2
    assert set(train.labels) == set(labels)
