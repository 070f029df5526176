"""When a deployed round has enough clients to start."""

import math
import time
from collections.abc import Collection

from fedcouple.server.channel import GatewayChannel, Notice

STRAGGLER_SECONDS = 20.0
NAMES_SHOWN = 8


class Quorum:
    """A new run waits for a full round of clients. From then on, half of one will do.

    Clients come back one at a time after a restart or an outage, so the first are not given the rounds alone.
    """

    def __init__(self, channel: GatewayChannel, per_round: int, resumed: bool) -> None:
        self._channel = channel
        self._per_round = per_round
        self._is_new_run = not resumed
        self._gathering = True

    def wait(self, left_out: Collection[str]) -> dict[str, int]:
        """The clients that can take an instruction, by name, with their node ids."""
        shown, enough_since, wait = None, math.inf, 0.0
        while True:
            self._channel.catch_up(wait)
            wait = 0.2
            if (attendance := self._channel.attendance) is None:
                continue
            expected = [name for name in attendance.enrolled if name not in left_out]
            busy = set(self._channel.unsettled.values())
            ready = {
                name: node
                for name, node in attendance.present.items()
                if name in expected and node not in busy
            }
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
                self._channel.send(Notice(text=notice))
                shown = notice


def _waiting_notice(ready: int, full: int, missing: list[str]) -> str:
    names = ", ".join(missing[:NAMES_SHOWN]) + (", ..." if len(missing) > NAMES_SHOWN else "")
    return f"Waiting for clients: {ready} of {full} are ready. " + (
        f"Missing: {names}" if missing else "Every client is banned, excluded or revoked."
    )
