"""Carries messages among simulated attackers, whose workers keep nothing. The defence sees none of it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedcouple.scenario.truth import MEMORY, SEATED, Scenario
from fedcouple.strategies.codec import from_record, to_record


class Relay:
    """Tells attackers which of them are seated, and keeps their memory. Idle without a scenario."""

    def __init__(self, scenario: Scenario | None) -> None:
        self._scenario = scenario
        self._attack = scenario.config.attack.name if scenario else None
        self._attackers: dict[int, int] = {}  # the round's, by node
        self.memory: dict[str, np.ndarray] = {}

    def brief(self, grid: Grid, instructions: Iterable[Message], number: int) -> list[Message]:
        asked = {message.metadata.dst_node_id: message for message in instructions}
        if scenario := self._scenario:
            self._attackers = {
                node.node_id: scenario.indices[node.name]
                for node in grid.get_nodes()
                if node.node_id in asked and scenario.attacks(node.name, number)
            }
            seated = ConfigRecord({"indices": sorted(self._attackers.values())})
            briefing = RecordDict({SEATED: seated, MEMORY: to_record(self.memory)})
            for node in self._attackers:
                asked[node].content = RecordDict({**asked[node].content, **briefing})
        return list(asked.values())

    def debrief(self, replies: Iterable[Message]) -> None:
        """Takes the changes to the memory out of the replies."""
        changes = {
            self._attackers[reply.metadata.src_node_id]: reply.content.array_records.pop(MEMORY)
            for reply in replies
            if reply.metadata.src_node_id in self._attackers
            and reply.has_content()
            and MEMORY in reply.content
        }
        for index in sorted(changes, reverse=True):
            self.memory = self.memory | from_record(changes[index])

    def state(self) -> dict[str, Any]:
        return {"attack": self._attack, "memory": list(self.memory.items())} if self.memory else {}

    def restore(self, state: dict[str, Any]) -> None:
        """A run that starts from another under a different attack begins with no memory."""
        if state and state["attack"] == self._attack:
            self.memory = dict(state["memory"])
