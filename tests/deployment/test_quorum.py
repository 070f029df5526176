import pytest

from fedcouple.server import quorum
from fedcouple.server.quorum import Attendance, Quorum

NAMES = "abcd"


def quorum_of(*presents, per_round=4, resumed=False, busy="", say=print):
    """It finds the next attendance at each look, and raises StopIteration if it waits past the last."""
    looks = (
        Attendance(list(NAMES), {name: NAMES.index(name) for name in names}, set(busy)) for names in presents
    )
    return Quorum(looks.__next__, say, per_round, resumed)


def test_a_new_run_waits_for_a_full_round_and_says_for_whom():
    notices = []
    assert list(quorum_of("", "abc", "abc", "abcd", say=notices.append).wait(set)) == list("abcd")
    assert len(notices) == 2
    assert notices[1] == "Waiting for clients: 3 of 4 are ready. Missing: d"


def test_later_rounds_go_on_with_half_and_regroup_after_fewer():
    waiting = quorum_of("abcd", "ab", "a", "ab", "abc", "abcd")
    assert ["".join(waiting.wait(set)) for _ in range(3)] == ["abcd", "ab", "abcd"]


def test_a_resumed_run_gives_up_on_stragglers(monkeypatch):
    monkeypatch.setattr(quorum, "STRAGGLER_SECONDS", -1)
    assert list(quorum_of("a", "ab", resumed=True).wait(set)) == ["a", "b"]


def test_the_banned_are_neither_awaited_nor_counted():
    assert list(quorum_of("ab").wait(lambda: {"c", "d"})) == ["a", "b"]
    with pytest.raises(StopIteration):
        quorum_of("cd", "cd", per_round=2, resumed=True).wait(lambda: {"c", "d"})


def test_banning_an_absent_client_ends_the_wait_for_it():
    assert list(quorum_of("abc", "abc").wait(iter([set(), {"d"}]).__next__)) == ["a", "b", "c"]


def test_a_client_that_owes_a_reply_is_not_ready():
    assert list(quorum_of("abcd", per_round=3, busy="b").wait(set)) == ["a", "c", "d"]
