import pytest

from fedcouple.server import quorum
from fedcouple.server.channel import Attendance
from fedcouple.server.quorum import Quorum

NAMES = "abcd"


class Channel:
    """Gives the next attendance at each look. It raises StopIteration if the quorum waits past the last."""

    def __init__(self, *attendances):
        self._attendances = iter(attendances)
        self.unsettled = {}
        self.notices = []

    def catch_up(self, wait):
        present = {name: NAMES.index(name) for name in next(self._attendances)}
        self.attendance = Attendance(enrolled=list(NAMES), present=present)

    def send(self, notice):
        self.notices.append(notice.text)


def test_a_new_run_waits_for_a_full_round_and_says_for_whom():
    channel = Channel("", "abc", "abc", "abcd")
    assert list(Quorum(channel, per_round=4, resumed=False).wait(())) == list("abcd")
    assert len(channel.notices) == 2
    assert channel.notices[1] == "Waiting for clients: 3 of 4 are ready. Missing: d"


def test_later_rounds_go_on_with_half_and_regroup_after_fewer():
    waiting = Quorum(Channel("abcd", "ab", "a", "ab", "abc", "abcd"), per_round=4, resumed=False)
    assert ["".join(waiting.wait(())) for _ in range(3)] == ["abcd", "ab", "abcd"]


def test_a_resumed_run_gives_up_on_stragglers(monkeypatch):
    monkeypatch.setattr(quorum, "STRAGGLER_SECONDS", -1)
    assert list(Quorum(Channel("a", "ab"), per_round=4, resumed=True).wait(())) == ["a", "b"]


def test_the_banned_are_neither_awaited_nor_counted():
    assert list(Quorum(Channel("ab"), per_round=4, resumed=False).wait({"c", "d"})) == ["a", "b"]
    with pytest.raises(StopIteration):
        Quorum(Channel("cd", "cd"), per_round=2, resumed=True).wait({"c", "d"})


def test_a_client_that_owes_a_reply_is_not_ready():
    channel = Channel("abcd")
    channel.unsettled = {"instruction": NAMES.index("b")}
    assert list(Quorum(channel, per_round=3, resumed=False).wait(())) == ["a", "c", "d"]
