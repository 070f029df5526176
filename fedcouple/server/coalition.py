"""Carries messages among simulated attackers, whose workers keep nothing. The defence sees none of it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedcouple.scenario.truth import MEMORY, SEATED, Scenario
from fedcouple.strategies.codec import from_record, to_record


class Relay:
    """Tells attackers which of them are seated, and keeps their shared memory between rounds."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self.memory: dict[str, np.ndarray] = {}

    def exchange(self, grid: Grid, instructions: Iterable[Message], number: int) -> list[Message]:
        """The round's replies, without what the attackers say to each other."""
        scenario, instructions = self._scenario, list(instructions)
        asked = {message.metadata.dst_node_id: message for message in instructions}
        attackers = {
            node.node_id: scenario.indices[node.name]
            for node in grid.get_nodes()
            if node.node_id in asked and scenario.attacks(node.name, number)
        }
        briefing = {
            SEATED: ConfigRecord({"indices": sorted(attackers.values())}),
            MEMORY: to_record(self.memory),
        }
        for node in attackers:
            asked[node].content = RecordDict({**asked[node].content, **briefing})
        replies = list(grid.send_and_receive(instructions, timeout=scenario.config.federation.deadline))
        changes = {
            attackers[reply.metadata.src_node_id]: reply.content.array_records.pop(MEMORY)
            for reply in replies
            if reply.has_content() and MEMORY in reply.content
        }
        for index in sorted(changes, reverse=True):
            self.memory = {**self.memory, **from_record(changes[index])}
        return replies

    def state(self) -> dict[str, Any]:
        return {"attack": self._scenario.config.attack.name, "memory": list(self.memory.items())}

    def restore(self, state: dict[str, Any]) -> None:
        """A run that starts from another under a different attack begins with no memory."""
        if state.get("attack") == self._scenario.config.attack.name:
            self.memory = dict(state["memory"])
