"""Child processes that stay offline and never outlive their parent."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from fedcouple.errors import FedcoupleError
from fedcouple.launch import tether
from fedcouple.locations import CACHE_VARIABLE, cache_folder

# Flower and Ray contact the outside unless all of these are set. Flower reads them on import.
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}

# One thread a process: workers already fill the cores, and sums then come out the same everywhere.
# The allocator keeps freed memory, or every batch would fault its activations in afresh.
TUNED = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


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
        "FLWR_HOME": str(home / "flwr"),
        "RAY_TMPDIR": str(home),
        "PYTHONUSERBASE": str(sysconfig.get_config_var("userbase")),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "no_proxy": "*",
        "NO_PROXY": "*",
    }


class Child:
    """A process, with its log and everything that it starts."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as output:
            self._tether = subprocess.Popen(
                [sys.executable, "-P", tether.__file__, *command],
                env=environment,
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
        # A short name, because Ray's socket paths below it are limited to 107 bytes.
        self.home = Path(tempfile.mkdtemp(prefix="fc"))
        self._children: list[Child] = []
        return self

    def start(self, name: str, command: Sequence[str], variables: Mapping[str, str] | None = None) -> Child:
        environment = offline_environment(self.home) | dict(variables or {})
        self._children.append(Child(name, command, environment, self.home / f"{name}.log"))
        return self._children[-1]

    def __exit__(self, *_: object) -> None:
        for child in reversed(self._children):
            child.stop()
        shutil.rmtree(self.home, ignore_errors=True)


@contextlib.contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
