"""Real fedcouple processes, on loopback or on hosts that are network namespaces."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
from typer.testing import CliRunner

from fedcouple.cli.main import app
from fedcouple.launch.offline import OFFLINE


def fedcouple(*words):
    """What a quick command prints. It runs in the test's process."""
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def status(run):
    return json.loads(fedcouple("status", run, "--json"))


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def rounds_of(run):
    file = run / "rounds.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def verdicts(line):
    return {update["client"]: update["verdict"] for update in line["updates"]}


def wait_for_round(run, condition):
    """The first round from now on whose verdicts, by client, meet the condition."""
    seen = len(rounds_of(run))
    return wait_until(lambda: [line for line in rounds_of(run)[seen:] if condition(verdicts(line))])[0]


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    def __init__(self, words, log, cwd, variables=()):
        self.log = log
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        environment = {**os.environ, **OFFLINE, "PATH": path, "OMP_NUM_THREADS": "1", **dict(variables)}
        with log.open("wb") as output:
            self.process = psutil.Popen(
                [str(word) for word in words], cwd=cwd, env=environment, stdout=output, stderr=output
            )

    @property
    def output(self):
        return self.log.read_text()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def wait_for(self, text):
        wait_until(lambda: self.process.poll() is not None or text in self.output)
        assert text in self.output

    def wait(self, timeout=240):
        return self.process.wait(timeout)

    def end(self, how=signal.SIGTERM):
        """Signal the command alone, and see that it leaves no process behind."""
        if self.process.poll() is None:
            family = self.family()
            self.process.send_signal(how)
            wait_until(lambda: not any(map(_is_alive, family)), timeout=30)

    @contextlib.contextmanager
    def frozen(self):
        family = self.family()
        for process in family:
            process.suspend()
        try:
            yield
        finally:
            for process in family:
                process.resume()


class Commands:
    """Starts commands, and ends whichever still run when the test does."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, *words, cwd=None, variables=()):
        log = self.folder / f"command-{len(self.started)}.log"
        self.started.append(Command(words, log, cwd or self.folder, variables))
        return self.started[-1]

    def start_clients(self, options, imports=""):
        """A `fedcouple client` for each list of options. They all exit 0 if this command does."""
        words = json.dumps([["client", *map(str, some)] for some in options])
        return self.start(sys.executable, "-P", Path(__file__).with_name("sites.py"), imports, words)

    def close(self):
        for command in self.started:
            print(f"$ {' '.join(command.process.args)}\n{command.output}")  # shown if the test fails
        with contextlib.ExitStack() as stack:
            for command in self.started:
                stack.callback(command.end)


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Network:
    """Hosts on one switch. They know each other by name and have no route to anything else."""

    def __init__(self, folder):
        self._prefix = f"fc{secrets.token_hex(4)}"
        self._hosts_file = folder / "hosts"
        self._hosts_file.write_text("127.0.0.1 localhost\n")
        self._namespaces = []
        self._ports = {}

    def _add_namespace(self, name):
        _ip("netns", "add", namespace := f"{self._prefix}-{name}")
        self._namespaces.append(namespace)
        _ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def open(self):
        self._switch = self._add_namespace("switch")
        _ip("-n", self._switch, "link", "add", "name", "switch", "up", "type", "bridge")

    def on(self, host):
        """The words that run a command on a host, which is made on first use."""
        namespace = f"{self._prefix}-{host}"
        if host not in self._ports:
            self._add_namespace(host)
            number = len(self._ports) + 1
            port = self._ports[host] = f"port{number}"
            peer = ("peer", "name", "eth0", "netns", namespace)
            _ip("-n", self._switch, "link", "add", "name", port, "up", "type", "veth", *peer)
            self.connect(host)
            _ip("-n", namespace, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
            _ip("-n", namespace, "link", "set", "eth0", "up")
            with self._hosts_file.open("a") as file:
                file.write(f"192.0.2.{number} {host}\n")
        # `ip netns exec` gives the command its own mounts.
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        return ["ip", "netns", "exec", namespace, "sh", "-c", script, str(self._hosts_file)]

    def connect(self, host):
        _ip("-n", self._switch, "link", "set", self._ports[host], "master", "switch")

    def cut_off(self, host):
        """Packets vanish, and neither end is told."""
        _ip("-n", self._switch, "link", "set", self._ports[host], "nomaster")

    def close(self):
        for namespace in self._namespaces:
            _ip("netns", "delete", namespace)
