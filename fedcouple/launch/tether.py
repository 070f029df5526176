"""Runs a command until it ends or standard input closes, then ends everything that it started.

The parent holds the other end of the pipe, so this works even when the parent is killed outright.
Process groups would not do: Flower and Ray both detach their children.
The last tether to end removes the home folder, if the parent is no longer there to do it.
"""

import contextlib
import ctypes
import os
import select
import subprocess
import sys
from pathlib import Path

import psutil

from fedcouple.launch.home import remove_if_unused

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 2.0


def run(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    family = psutil.Process().children(recursive=True)
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    exit_code = child.returncode
    while family := family or psutil.Process().children(recursive=True):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=1)
        family = []
    return 1 if exit_code is None else exit_code


if __name__ == "__main__":
    home, lock, *command = sys.argv[1:]
    try:
        sys.exit(run(command))
    finally:
        os.close(int(lock))
        remove_if_unused(Path(home))
