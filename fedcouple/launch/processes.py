"""Child processes that stay offline and never outlive their parent."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fedcouple.errors import FedcoupleError
from fedcouple.launch.home import make_home
from fedcouple.launch.offline import OFFLINE
from fedcouple.locations import CACHE_VARIABLE, cache_folder

# One thread a process: workers already fill the cores, and sums then come out the same everywhere.
# The allocator keeps freed memory, or every batch would fault its activations in afresh.
TUNED = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def offline_environment(home: Path) -> dict[str, str]:
    """The environment for Flower and Ray processes, with `home` as their private home folder."""
    # Without this file Ray asks the clouds' metadata services where it runs. No variable stops that.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **os.environ,
        **OFFLINE,
        CACHE_VARIABLE: str(cache_folder()),
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME")
        or str(Path.home() / ".cache"),  # pretrained models
        "FLWR_HOME": str(home / "flwr"),
        "RAY_TMPDIR": str(home),
        "TMPDIR": str(home),  # so that what a killed process leaves goes with the folder
        "PYTHONUSERBASE": str(sysconfig.get_config_var("userbase")),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "no_proxy": "*",
        "NO_PROXY": "*",
    }


class Child:
    """A process, with its log and everything that it starts."""

    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], home: Path, lock: int
    ) -> None:
        self.name = name
        self.log = home / f"{name}.log"
        with self.log.open("ab") as output:
            self._tether = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedcouple.launch.tether", str(home), str(lock), *command],
                env=environment,
                pass_fds=[lock],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._tether.poll()

    def log_tail(self, lines: int = 20) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])

    def require_running(self) -> None:
        if self.exit_code is not None:
            raise FedcoupleError(f"{self.name} stopped with exit code {self.exit_code}:\n{self.log_tail()}")

    def wait_for_port(self, port: int, timeout: float = 180) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self.require_running()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                return
            time.sleep(0.02)
        raise FedcoupleError(f"{self.name} did not listen within {timeout:.0f} s:\n{self.log_tail()}")

    def stop(self) -> None:
        self._tether.communicate()  # closes the pipe that the tether waits on


class Supervisor:
    """Owns a private home folder and the processes that run in it, until its block ends."""

    def __enter__(self) -> Self:
        self.home, self._lock = make_home()
        self._children: list[Child] = []
        return self

    def start(self, name: str, command: Sequence[str], variables: Mapping[str, str] | None = None) -> Child:
        environment = offline_environment(self.home) | dict(variables or {})
        self._children.append(Child(name, command, environment, self.home, self._lock))
        return self._children[-1]

    def __exit__(self, *_: object) -> None:
        for child in reversed(self._children):
            child.stop()
        shutil.rmtree(self.home, ignore_errors=True)
        os.close(self._lock)
