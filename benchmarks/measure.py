"""What the benchmarks share: a comparison, and a watch on the processes being timed."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class Comparison:
    work: str
    baseline: float
    ours: float
    unit: str
    baseline_mib: float | None = None
    our_mib: float | None = None
    note: str = ""
    ratios: Sequence[float] = ()  # of each pair, where the two times are medians


def paired(work: str, baseline: Sequence[float], ours: Sequence[float], note: str = "") -> Comparison:
    ratios = [theirs / mine for theirs, mine in zip(baseline, ours, strict=True)]
    return Comparison(work, *map(statistics.median, (baseline, ours)), "s", note=note, ratios=ratios)


@dataclass
class Timeline:
    """A run, as seen from outside through the file that it adds a line to after each round."""

    lines_at: list[float] = field(default_factory=list)  # seconds since the command started
    total: float = 0.0
    memory: list[tuple[int, float]] = field(default_factory=list)  # lines so far, and MiB of all processes

    @property
    def peak_mib(self) -> float:
        return max(mib for _, mib in self.memory)

    def round_seconds(self, start: int = 1, stop: int = -1) -> float:
        """The mean over a range of rounds; by default all but the first and the last.

        The first includes start-up, and the last is evaluated with no training to overlap it.
        """
        times = self.lines_at[start - 1 : stop]
        return (times[-1] - times[0]) / (len(times) - 1)


def _family_mib() -> float:
    """Proportional set sizes, so that pages shared between processes count once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total / 2**20


def watch(
    file: Path, started: float, is_done: Callable[[Timeline], bool], *, memory: bool = False
) -> Timeline:
    timeline, measured_at, size = Timeline(), time.monotonic(), 0
    while True:
        done = is_done(timeline)
        if file.exists() and size != (size := file.stat().st_size):
            added = file.read_bytes().count(b"\n") - len(timeline.lines_at)
            timeline.lines_at += [time.monotonic() - started] * added
        if done:
            timeline.total = time.monotonic() - started
            return timeline
        if memory and time.monotonic() > measured_at + 4:  # reading the page tables is not free
            timeline.memory.append((len(timeline.lines_at), _family_mib()))
            measured_at = time.monotonic()
        time.sleep(0.01)


def median_seconds(actions: Sequence[Callable[[], float]], repeats: int) -> list[float]:
    """Each action's median time. They take turns, so that a drift in the machine's speed hits all alike."""
    times = [[action() for action in actions] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
