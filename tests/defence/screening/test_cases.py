import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedcouple.defence.screening.calibration import surprise
from fedcouple.defence.screening.cases import Case, joint


@pytest.mark.parametrize("score", [-3, 0, 2, 7, 40])
def test_surprise_is_the_tail_of_students_t(score):
    assert surprise(np.float32(score)) == pytest.approx(-stats.t.logsf(score, 12))


def test_an_absurd_score_is_still_a_number():
    assert 100 < surprise(np.float32(1e30)) < math.inf


def test_each_member_of_a_group_pays_for_being_picked():
    assert joint([10, 9, 1], population=101) == pytest.approx(22 - 1.5 * math.log(100 * 99 / 2))
    assert joint([10, 9, 1], population=6) == pytest.approx(10 - 3 + 9 - 3)


def test_a_crowd_that_reacts_faintly_is_no_group():
    assert joint([2.9] * 500, population=1000) == 0


@given(st.floats(3, 30), st.integers(1, 100))
def test_a_lasting_difference_counts_at_most_twice(score, rounds):
    case = Case(since=1)
    case.add(1, score, score, presence=1)
    once = case.evidence
    for number in range(rounds):
        case.add(number + 2, score, score, presence=1)
    assert once < case.evidence <= 2 * once + 1e-9


@given(st.lists(st.floats(-5, 1000), min_size=1, max_size=20))
def test_what_a_client_shows_while_kept_out_adds_no_suspicion_and_cannot_start_a_proof(later):
    case = Case(since=1)
    case.add(1, score=5, proof=0, presence=1)
    before = case.evidence
    for number, score in enumerate(later, start=2):
        case.add(number, score, score, presence=0)
        assert case.evidence <= before
        assert case.proof == 0
