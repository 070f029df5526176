"""Carries out an operator's decisions on a running strategy."""

import threading
from collections.abc import Callable
from typing import Any

from fedcouple.defence.pipeline import RoundResult
from fedcouple.errors import FedcoupleError
from fedcouple.launch.gateway.hub import Hub
from fedcouple.launch.operation.alerts import Alerts
from fedcouple.runs.decisions import Action, Decision, carried_out, in_force, read_decisions, record_decisions
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies.coordinator import Coordinator


class Oversight:
    """A ban takes effect as soon as it is read. Pardons and trust change the detector, so between rounds.

    A round's line lists the decisions that it was the first to follow. A resume goes back to a round's
    checkpoint and line together, so it repeats exactly the pardons that the checkpoint lacks.
    """

    def __init__(self, folder: RunFolder, hub: Hub, alerts: Alerts, say: Callable[[str], None]) -> None:
        self._folder, self._hub, self._alerts, self._say = folder, hub, alerts, say
        record_decisions(folder, [])  # so that the file is the server's, whoever adds to it
        self._decisions = read_decisions(folder)
        self._coordinator: Coordinator | None = None
        self._unrecorded: list[Decision] = []
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        """Any thread may call it."""
        with self._lock:
            known = set(self._decisions)
            try:
                self._decisions = read_decisions(self._folder)
            except FedcoupleError as error:
                self._hub.say_once(f"The decisions read so far stand. {error}")
            banned = {name: ban.reason for name, ban in in_force(self._decisions, Action.BAN).items()}
            self._hub.banned = banned
            if self._coordinator:
                self._coordinator.banned_by_operator = banned
            for decision in self._decisions:
                if decision not in known:
                    self._say(f"{decision.client} is {decision.reason}")
                    self._alerts.send(decision.action.done, decision.reason, client=decision.client)

    def before_round(self, coordinator: Coordinator) -> None:
        screen = coordinator.pipeline.screen
        if self._coordinator is None:  # only now does a run that starts from another have its lines
            self._coordinator, self._done = coordinator, set(carried_out(self._folder.rounds()))
            self._trusted_by_settings = set(screen.trusted) if screen else set()
        self.refresh()
        decisions = self._decisions
        for decision in decisions:
            if decision not in self._done:
                self._done.add(decision)
                self._unrecorded.append(decision)
                if screen and decision.action is not Action.BAN:
                    screen.lift_ban(decision.client)
                    self._alerts.forget(decision.client)
        if screen:
            screen.trusted = self._trusted_by_settings | in_force(decisions, Action.TRUST).keys()

    def after_round(self, result: RoundResult) -> dict[str, Any]:
        self._alerts.tell_of(result)
        decisions, self._unrecorded = self._unrecorded, []
        return (
            {"decisions": [decision.model_dump(mode="json") for decision in decisions]} if decisions else {}
        )
