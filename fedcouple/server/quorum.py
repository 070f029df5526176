"""When a deployed round has enough clients to start."""

import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

STRAGGLER_SECONDS = 20.0
LOOK_SECONDS = 0.1
NAMES_SHOWN = 8


class Attendance(NamedTuple):
    enrolled: list[str]
    present: dict[str, int]  # name to node id
    busy: set[str]  # those that owe a reply


class Quorum:
    """A new run waits for a full round of clients. From then on, half of one will do.

    Clients come back one at a time after a restart or an outage, so the first are not given the rounds alone.
    """

    def __init__(
        self, attendance: Callable[[], Attendance], say: Callable[[str], None], per_round: int, resumed: bool
    ) -> None:
        self._attendance, self._say = attendance, say
        self._per_round = per_round
        self._is_new_run = not resumed
        self._gathering = True

    def wait(self, left_out: Callable[[], Collection[str]]) -> dict[str, int]:
        """The clients that can take an instruction, by name, with their node ids."""
        shown, enough_since = None, math.inf
        while True:
            (enrolled, present, busy), unwanted = self._attendance(), left_out()
            expected = [name for name in enrolled if name not in unwanted]
            ready = {name: present[name] for name in expected if name in present and name not in busy}
            full = max(1, min(self._per_round, len(expected)))
            if len(ready) < (full if self._is_new_run else math.ceil(full / 2)):
                self._gathering, enough_since = True, math.inf
            else:
                enough_since = min(enough_since, time.monotonic())
                waited = time.monotonic() - enough_since
                if len(ready) >= full or not self._gathering or waited > STRAGGLER_SECONDS:
                    self._is_new_run = self._gathering = False
                    return ready
            if shown != (
                notice := _waiting_notice(len(ready), full, [n for n in expected if n not in ready])
            ):
                self._say(shown := notice)
            time.sleep(LOOK_SECONDS)


def _waiting_notice(ready: int, full: int, missing: list[str]) -> str:
    names = ", ".join(missing[:NAMES_SHOWN]) + (", ..." if len(missing) > NAMES_SHOWN else "")
    return f"Waiting for clients: {ready} of {full} are ready. " + (
        f"Missing: {names}" if missing else "Every client is banned, excluded or revoked."
    )
