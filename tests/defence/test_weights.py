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
