import numpy as np
import pytest

from fedcouple.scenario.truth import Scenario
from fedcouple.settings import load_config


def scenario(*overrides):
    return Scenario(load_config("fashion-mnist", overrides))


def attackers_seated(cast, rounds, clients=None):
    malicious, clients = set(cast.malicious_names()), clients or sorted(cast.indices)
    return [len(malicious & set(cast.sample(number, clients, 10))) for number in rounds]


def test_availability_matches_drawing_seats_one_by_one():
    rng, counts = np.random.default_rng(0), []
    for _ in range(2000):
        seats = set()
        while len(seats) < 10:
            seats.add(rng.integers(10) if rng.random() < 0.6 else rng.integers(10, 100))
        counts.append(sum(seat < 10 for seat in seats))
    assert np.mean(attackers_seated(scenario(), range(91, 2091))) == pytest.approx(np.mean(counts), abs=0.12)


def test_before_the_start_seats_do_not_depend_on_the_attack():
    casts = (
        scenario(),
        scenario("attack.malicious=0"),
        scenario("attack.malicious=0.4", "attack.availability=1"),
    )
    assert len({tuple(cast.sample(90, sorted(cast.indices), 10)) for cast in casts}) == 1


@pytest.mark.parametrize(
    ("share", "alpha", "seated"), [(0.03, 1, 3), (1, 0.6, 10), (0.95, 0, 5), (0, 0.6, 0)]
)
def test_a_pool_that_runs_out_is_filled_from_the_other(share, alpha, seated):
    cast = scenario(f"attack.malicious={share}", f"attack.availability={alpha}")
    assert set(attackers_seated(cast, range(91, 100))) == {seated}


def test_occasional_attackers_skip_their_share_of_rounds():
    cast = scenario("attack.skip=0.2")
    attacks = [cast.attacks(client, number) for client in cast.malicious_names() for number in range(91, 291)]
    assert np.mean(attacks) == pytest.approx(0.8, abs=0.03)
    assert not any(cast.attacks(client, 90) for client in cast.indices)


def test_attackers_hold_the_class_that_others_lack():
    cast = scenario("data.partition=missing-class", "attack.malicious=0.4")
    assert np.flatnonzero(cast.malicious).max() < 70
