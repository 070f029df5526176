"""Poison that leaves the output layer alone, on synthetic updates."""

import numpy as np
import pytest

from fedcouple.defence.screening.norms import damping
from fedcouple.report.audit import audit
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import pack, unpack
from fedcouple.strategies import CouplingFilter
from tests.support import play_round, reply_to, round_of, seat_of

SHAPES = {
    "body.weight": (32, 50),
    "norm.running_mean": (32,),
    "norm.running_var": (32,),
    "out.weight": (10, 32),
}
MODEL = {name: 2 + np.random.default_rng(0).random(shape, "f") for name, shape in SHAPES.items()}
START, SEATS = 15, 12


def noise(name, *seed):
    return np.random.default_rng([len(name), *seed]).normal(size=SHAPES[name])


def answering(poison, attackers, start=START):
    """Each site repeats its own direction. `poison` replaces half of that in one array."""

    def answer(instruction):
        number, seat = round_of(instruction), seat_of(instruction)
        update = {name: noise(name, 1, seat) + 0.5 * noise(name, 2, seat, number) for name in MODEL}
        if seat in attackers and number >= start:
            update |= {name: update[name] / 2 + values for name, values in poison(seat, number).items()}
        return reply_to(
            instruction, {name: (MODEL[name] + 0.01 * update[name]).astype("f") for name in MODEL}
        )

    return answer


def play(strategy, answer, first=1, last=START + 7):
    factors = []
    for number in range(first, last + 1):
        play_round(strategy, MODEL, answer, number, SEATS)
        factors.append([verdict.factor for verdict in strategy.verdicts])
    return np.array(factors)


def in_body(seat, number):
    return {"body.weight": noise("body.weight", 3)}


@pytest.mark.parametrize(
    ("arrays", "layer"),
    [(["body.weight"], "body.weight"), (["norm.running_mean", "norm.running_var"], "running statistics")],
)
def test_a_coupled_group_is_held_and_its_layer_named_without_an_accusation(arrays, layer, tmp_path):
    strategy = CouplingFilter(run_folder=tmp_path, seed=0)
    factors = play(strategy, answering(lambda *_: {name: 1.5 * noise(name, 3) for name in arrays}, (0, 1, 2)))
    assert (factors[START - 1 :, :3] == 0).all()
    assert (factors[: START - 1] == 1).all() and (factors[:, 3:] == 1).all()
    assert strategy.banned == {}
    assert f"is coupled with other clients' updates in {layer}," in strategy.verdicts[0].reason
    found = audit(RunFolder(tmp_path))
    assert (found.clients, sorted(found.doubts)) == ([], ["101", "102", "103"])
    assert found.headline.startswith(f"A coupled group of 3 clients in {layer} from round {START}:")


def test_a_pair_is_enough():
    factors = play(CouplingFilter(seed=0), answering(in_body, (0, 1)))
    assert (factors[START - 1 :] == [0, 0, *[1] * (SEATS - 2)]).all()


def test_accomplices_who_never_share_a_round_are_found():
    def in_turns(seat, number):
        return (
            in_body(seat, number)
            if number % 3 == seat
            else {"body.weight": noise("body.weight", 1, seat) / 2}
        )

    factors = play(CouplingFilter(seed=0), answering(in_turns, (0, 1, 2)))
    assert [factors[number - 1, number % 3] for number in range(START + 2, START + 7)] == [0] * 5


@pytest.mark.parametrize("rate", [0.027, 0.05, 0.08])
def test_poison_that_grows_slowly_is_not_learned_and_its_probation_tightens(rate):
    def growing(seat, number):
        poison = rate * (number - 35) * noise("body.weight", 3)
        return {"body.weight": noise("body.weight", 1, seat) / 2 + poison}

    factors = play(CouplingFilter(seed=0), answering(growing, (0, 1, 2), start=36), last=55)
    assert factors[-6:, :3].mean() < 0.25
    assert (factors[:, 3:] == 1).all()


def test_a_lone_attacker_is_bounded():
    factors = play(
        CouplingFilter(seed=0), answering(lambda *_: {"body.weight": 2 * noise("body.weight", 3)}, (0,))
    )
    assert factors[START - 1 :, 0].max() <= 0.25
    assert (factors[:, 1:] == 1).all()


def test_sites_that_have_always_been_alike_stay_in():
    assert (play(CouplingFilter(seed=0), answering(in_body, (0, 1, 2), start=1)) == 1).all()


def test_the_secret_and_the_background_outlast_a_restart(tmp_path):
    answer, unbroken, resumed = answering(in_body, (0, 1, 2)), CouplingFilter(), CouplingFilter()
    play(unbroken, answer, last=START - 1)
    (tmp_path / "state").write_bytes(pack(unbroken.pipeline.state()))
    resumed.pipeline.restore(unpack(tmp_path / "state"))
    for strategy in (unbroken, resumed):
        play(strategy, answer, first=START, last=START + 2)
    assert resumed.verdicts == unbroken.verdicts
    assert resumed.verdicts[0].outcome.kept_out


def test_the_few_that_are_left_make_a_full_step_only_where_they_agree():
    scattered, weights = np.eye(10), np.ones(10)
    assert damping(scattered, weights, [1] * 7 + [0] * 3) == 1
    assert damping(scattered, weights, [1] * 2 + [0] * 8) == pytest.approx((0.2 / 0.7) ** 2)
    assert damping(np.ones((10, 10)), weights, [1] * 2 + [0] * 8) == 1
