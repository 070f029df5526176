"""The private temporary folder in which Flower's and Ray's processes live.

Its owner and each tether share one lock in it. The system frees that however they end, so a free lock
marks a folder that can go.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from fedcouple.errors import FedcoupleError

PREFIX, LOCK = "fc", "fedcouple.lock"
# A socket's path has at most 103 bytes on macOS. Ray adds about 70 to the home's, and its own name 11.
LONGEST_PARENT = 20
SHORT_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")


def _parent() -> Path:
    candidates = (tempfile.gettempdir(), *SHORT_PARENTS)
    for parent in candidates:
        if len(os.fsencode(parent)) <= LONGEST_PARENT and os.access(parent, os.W_OK | os.X_OK):
            return Path(parent)
    raise FedcoupleError(
        f"Flower and Ray need a writable temporary folder whose path has at most {LONGEST_PARENT} bytes, "
        f"for their sockets. None of {', '.join(candidates)} will do. Set TMPDIR to one."
    )


def make_home() -> tuple[Path, int]:
    """A new folder and the descriptor of its lock. Those left by a power cut or a wholesale kill go first."""
    parent = _parent()
    for earlier in parent.glob(f"{PREFIX}*"):
        remove_if_unused(earlier)
    try:
        home = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        lock, draft = tempfile.mkstemp(dir=home)
        with contextlib.suppress(OSError):  # without locks nobody else can take it, either
            fcntl.flock(lock, fcntl.LOCK_EX)
        Path(draft).rename(home / LOCK)  # only now, so that it is never seen free
    except OSError as error:
        raise FedcoupleError(f"Cannot make a folder in {parent}: {error.strerror}. Set TMPDIR.") from error
    return home, lock


def remove_if_unused(home: Path) -> None:
    with contextlib.suppress(OSError):
        if home.lstat().st_uid == os.getuid() and not home.is_symlink():
            with (home / LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(home, ignore_errors=True)
