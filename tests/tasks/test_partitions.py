import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcouple.errors import FedcoupleError
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.task import Examples, Schema, Task


def task_of(count):
    examples = Examples(np.zeros((count, 1), np.float32), np.arange(count) % 10)
    return Task(Schema(tuple("abcdefghij"), (1,)), examples, examples)


LARGE = task_of(60_000)
DISJOINT = st.one_of(
    st.fixed_dictionaries({"size_spread": st.floats(0, 1e4)}),
    st.fixed_dictionaries({"partition": st.just("dirichlet"), "concentration": st.floats(1e-6, 1e4)}),
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    options=DISJOINT, clients=st.integers(1, 40), spare=st.integers(0, 900), seed=st.integers(0, 2**63 - 1)
)
def test_every_example_is_dealt_once_and_no_client_starves(data, options, clients, spare, seed):
    count = clients + spare
    shares = partition(task_of(count), data(**options), clients, seed)
    assert len(shares) == clients
    assert sorted(np.concatenate(shares)) == list(range(count))
    assert min(map(len, shares)) >= min(10, count // clients)


@pytest.mark.parametrize("options", [{}, {"partition": "dirichlet"}, {"examples_per_client": 5}])
def test_the_seed_alone_decides(data, options):
    def deal(seed):
        return [rows.tolist() for rows in partition(task_of(300), data(**options), 7, seed)]

    assert deal(1) == deal(1) != deal(2)


def test_iid_sizes_are_equal_or_log_normal(data):
    assert {len(rows) for rows in partition(LARGE, data(), 100, 0)} == {600}
    sizes = [len(rows) for rows in partition(LARGE, data(size_spread=0.5), 200, 0)]
    assert np.log(sizes).std() == pytest.approx(0.5, abs=0.08)


def test_overlapping_clients_hold_no_example_twice(data):
    shares = partition(task_of(50), data(examples_per_client=30), 80, 0)
    assert [len(set(rows)) for rows in shares] == [30] * 80
    assert len({tuple(rows) for rows in shares}) == 80


@pytest.mark.parametrize("concentration", [0.5, 5.0])
def test_class_shares_have_the_variance_of_a_dirichlet(data, concentration):
    shares = partition(LARGE, data(partition="dirichlet", concentration=concentration), 50, 0)
    fractions = np.array([np.bincount(LARGE.train.labels[rows], minlength=10) for rows in shares]) / 6000
    assert fractions.var() == pytest.approx(0.02 * 0.98 / (50 * concentration + 1), rel=0.3)


@pytest.mark.parametrize(("share", "holders"), [(0.0, 100), (0.3, 70), (0.99, 1)])
def test_only_the_first_clients_hold_the_missing_classes(data, share, holders):
    options = data(partition="missing-class", missing_classes=["b", 4], missing_share=share)
    held = [set(LARGE.train.labels[rows]) for rows in partition(LARGE, options, 100, 0)]
    assert held == [set(range(10))] * holders + [set(range(10)) - {1, 4}] * (100 - holders)


def test_ten_thousand_clients(data):
    shares = partition(LARGE, data(partition="dirichlet", concentration=0.01), 10_000, 0)
    assert {len(rows) for rows in shares} == {6}


@pytest.mark.parametrize(
    ("options", "clients", "message"),
    [
        ({}, 101, "101 clients cannot share 100"),
        ({"examples_per_client": 101}, 2, "only 100 training examples"),
        ({"partition": "missing-class"}, 2, "needs data.missing-classes"),
        ({"partition": "missing-class", "missing_classes": list(range(10))}, 10, "client 7 with no examples"),
        ({"partition": "dirichlet", "size_spread": 1.0}, 2, "cannot be used with"),
    ],
)
def test_impossible_partitions(data, options, clients, message):
    with pytest.raises(FedcoupleError, match=message):
        partition(task_of(100), data(**options), clients, 0)
