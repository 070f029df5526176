"""Keeps report.html current while a run goes on."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

LEAST_PAUSE, LONGEST_PAUSE = 5.0, 60.0  # seconds between two pages
PAUSE_FACTOR = 4  # times as long as the last page took


class LiveReport:
    """A process of low priority writes each page, so that it takes neither the rounds' GIL nor their core."""

    def __init__(self, run: Path, say: Callable[[str], None]) -> None:
        self._run, self._say = run, say
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at, self._due_at = 0.0, time.monotonic() + LEAST_PAUSE
        self._reported = 0  # the size of rounds.jsonl

    def tick(self) -> None:
        now = time.monotonic()
        if self._process and (status := self._process.poll()) is not None:
            pause = PAUSE_FACTOR * (now - self._started_at)
            self._process, self._due_at = None, now + min(max(pause, LEAST_PAUSE), LONGEST_PAUSE)
            if status:
                self._say(f"report.html could not be renewed. `fedcouple report {self._run}` says why.")
        size = (self._run / "rounds.jsonl").stat().st_size
        if self._process is None and now >= self._due_at and size != self._reported:
            self._reported, self._started_at = size, now
            command = ["nice", sys.executable, "-P", "-m", "fedcouple", "report", str(self._run)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
