import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from fedcouple.errors import FedcoupleError
from fedcouple.settings import load_config
from fedcouple.tasks.classes import check_references
from fedcouple.tasks.holdout import hold_out
from fedcouple.tasks.task import Column, Examples, Schema, standardised

SCHEMA = Schema(("Ankle boot", "automobile", "A", "a"), (2, 1, 2), offset=(1.0, 2.0), scale=(2.0, 4.0))


def test_schema_survives_json():
    columns = (Column("a", "number", unit="€", fill=0.1), Column("b", "category", ("u", "v")))
    table = Schema(("ja", "né"), (3,), (0.1,), (1 / 3,), label="y", columns=columns)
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


@pytest.mark.parametrize("key", ["attack.source", "data.missing-classes", "strategy.source"])
def test_a_number_that_could_be_a_label_or_an_index_is_refused(key):
    def check(value, classes):
        config = load_config("digits", ["attack.source=0", "attack.target=3", f"{key}={value}"])
        check_references(config, Schema(tuple(classes), (1,)), attacks=True)

    check("1", "0123")
    check('"1"', "123")
    with pytest.raises(FedcoupleError, match=f'{key}: 1 is the label .* write "1" or "2"'):
        check("1", "123")


def test_a_number_that_is_no_index_is_a_label():
    assert list(map(Schema(("-1", "10"), (1,)).class_index, (-1, 10))) == [0, 1]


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
