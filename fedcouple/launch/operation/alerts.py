"""Tells the operator's command or webhook what has happened, without holding up a round."""

import json
import queue
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx

from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.screening.policy import CHANGE_OF_DATA, MAJORITY
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.errors import FedcoupleError

TIMEOUT_SECONDS = 10.0
RETRY_PAUSES = (1.0, 4.0)
CLOSING_SECONDS = 20.0
BRAKE = (CHANGE_OF_DATA, MAJORITY)

Receiver = Callable[[bytes], None]


def command_receiver(command: str) -> Receiver:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise FedcoupleError(f"--alert-command: {error}.") from error
    if not (program := words and shutil.which(words[0])):
        raise FedcoupleError(f"--alert-command: {command!r} does not begin with a program that can be run.")
    return partial(_run, [str(Path(program).absolute()), *words[1:]])


def _run(words: list[str], alert: bytes) -> None:
    try:
        status = subprocess.run(words, input=alert + b"\n", timeout=TIMEOUT_SECONDS).returncode
    except subprocess.TimeoutExpired:
        raise FedcoupleError(f"the command took over {TIMEOUT_SECONDS:g} s") from None
    except OSError as error:
        raise FedcoupleError(f"the command cannot be run: {error.strerror}") from None
    if status:
        raise FedcoupleError(f"the command exited with {status}")


def webhook_receiver(url: str) -> Receiver:
    try:
        if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
            return partial(_post, parsed)
    except httpx.InvalidURL:
        pass
    raise FedcoupleError("--alert-webhook must be an http:// or https:// URL.")


def _post(url: httpx.URL, alert: bytes) -> None:
    """No failure quotes the URL, which often holds a secret."""
    for pause in (0.0, *RETRY_PAUSES):
        time.sleep(pause)
        try:
            headers = {"content-type": "application/json"}
            response = httpx.post(url, content=alert, headers=headers, timeout=TIMEOUT_SECONDS)
        except httpx.HTTPError as error:
            failure = f"the webhook cannot be reached ({type(error).__name__})"
            continue
        if response.is_success:
            return
        failure = f"the webhook answered {response.status_code}"
        if not (response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS):
            break
    raise FedcoupleError(failure)


def _event_of(verdict: Verdict) -> str | None:
    if verdict.outcome is Outcome.BANNED:
        return "banned"
    if verdict.outcome is Outcome.DROPPED and not verdict.factor:  # by the filter, not by a rule like Krum
        return "held"
    return "flagged" if verdict.outcome is Outcome.ACCEPTED and verdict.score is not None else None


class Alerts:
    """Each receiver gets every alert, in order, on a thread of its own."""

    def __init__(self, run: Path, receivers: list[Receiver], say: Callable[[str], None]) -> None:
        self._run, self._say = run, say
        self._told: dict[str, str | None] = {}
        self._notices: set[str] = set()
        self._queues = [queue.SimpleQueue[bytes | None]() for _ in receivers]
        self._threads = [
            threading.Thread(target=self._deliver, args=pair, name="alerts", daemon=True)
            for pair in zip(receivers, self._queues, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, event: str, reason: str, number: int | None = None, client: str | None = None) -> None:
        subject = f"{client} {event}" if client else event
        alert = {
            "event": event,
            "client": client,
            "round": number,
            "reason": reason,
            "run": str(self._run),
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "text": f"{self._run.name}{f', round {number}' if number else ''}: {subject}: {reason}",
        }
        for waiting in self._queues:
            waiting.put(json.dumps(alert).encode())

    def tell_of(self, result: RoundResult) -> None:
        """What is new in this round."""
        for verdict in result.verdicts:
            if verdict.outcome is not Outcome.REJECTED:
                event, before = _event_of(verdict), self._told.get(verdict.client)
                self._told[verdict.client] = event
                if event and event != before:
                    self.send(event, verdict.reason, result.number, verdict.client)
        for notice in result.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                self.send("brake" if notice in BRAKE else "notice", notice, result.number)

    def forget(self, client: str) -> None:
        self._told.pop(client, None)

    def _deliver(self, receiver: Receiver, waiting: queue.SimpleQueue[bytes | None]) -> None:
        while alert := waiting.get():
            try:
                receiver(alert)
            except FedcoupleError as error:
                self._say(f"An alert was not delivered: {error}.")

    def close(self) -> None:
        for waiting in self._queues:
            waiting.put(None)
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in self._threads):
            self._say("Some alerts were not delivered before the server ended.")
