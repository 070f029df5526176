import numpy as np

from fedcouple.defence.weights import WeightBound


def test_a_claim_is_capped_at_five_times_the_median():
    assert WeightBound().bound("abcde", [10, 20, 30, 140, 1e9]).tolist() == [10, 20, 30, 140, 150]


def test_one_of_two_cannot_set_the_median():
    assert WeightBound().bound("ab", [10, 1e9]).tolist() == [10, 50]


def test_clients_that_fill_every_round_still_have_one_vote_each():
    bound = WeightBound()
    bound.bound("abcde", [10] * 5)
    for _ in range(20):
        weights = bound.bound("xyz", [1e9] * 3)
    assert weights.tolist() == [50] * 3


def weights_over_time(bound, norm, rounds=5):
    return [bound.bound("abcd", [10, 10, 10, 1000], np.array([1, 1, 1, norm]))[-1] for _ in range(rounds)]


def test_a_claim_that_the_updates_bear_out_earns_its_weight():
    assert weights_over_time(WeightBound(), norm=12) == [50, 150, 450, 1000, 1000]


def test_a_claim_beside_ordinary_updates_earns_nothing():
    assert weights_over_time(WeightBound(), norm=2) == [50] * 5


def test_doubt_takes_earned_weight_back():
    bound = WeightBound()
    weights_over_time(bound, norm=12)
    bound.doubt("d")
    assert weights_over_time(bound, norm=12, rounds=1) == [50]
