import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fedcouple.cli.main import app
from fedcouple.errors import FedcoupleError
from fedcouple.launch import home
from fedcouple.launch.processes import Supervisor

OWNER = """
import sys
from fedcouple.launch.processes import Supervisor
with Supervisor() as supervisor:
    for name in "ab":
        supervisor.start(name, ["sleep", "60"])
    print(supervisor.home, flush=True)
    sys.stdin.read()
"""


def test_a_killed_command_leaves_no_temporary_folder():
    command = [sys.executable, "-c", OWNER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        home.remove_if_unused(folder)
        assert (folder / "a.log").exists()
        owner.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while folder.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_only_abandoned_folders_of_ours_go_at_the_next_start():
    abandoned, lock = home.make_home()
    os.close(lock)
    unrelated = tempfile.TemporaryDirectory(prefix=home.PREFIX, dir=abandoned.parent)
    with unrelated as other, Supervisor() as live, Supervisor():
        assert (abandoned.exists(), live.home.exists(), Path(other).exists()) == (False, True, True)


def test_a_long_tmpdir_is_passed_over_or_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Supervisor() as supervisor:
        socket = "ray/session_2027-01-01_00-00-00_000000_4194304/sockets/plasma_store"
        assert len(str(supervisor.home / socket)) <= 103
    monkeypatch.setattr(home, "SHORT_PARENTS", ())
    with pytest.raises(FedcoupleError, match="Set TMPDIR"):
        home.make_home()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["demo"], "`demo` needs Linux or macOS"), (["server"], "WSL"), (["audit", "."], "not a run folder")],
)
def test_windows_is_told_at_once_what_it_cannot_run(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedcouple.cli.main.sys", SimpleNamespace(platform="win32"))
    assert message in str(CliRunner().invoke(app, arguments).exception)
    assert not list(tmp_path.iterdir())


def test_the_command_and_the_report_load_without_unix_modules():
    imports = "import sys, fedcouple.cli.main, fedcouple.report.page; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", imports], capture_output=True, text=True, check=True)
    assert not {"fedcouple.launch.home", "fedcouple.launch.tether"} & set(loaded.stdout.split())
