"""Writes a simulation's ground truth into its record, after the defence has had its say."""

from typing import Any

import numpy as np

from fedcouple.runs.folder import Line
from fedcouple.scenario.attacks import goal_of, only_relabels
from fedcouple.scenario.truth import Scenario
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.sites import Site
from fedcouple.tasks.task import Task, has_class


class GroundTruth:
    def __init__(self, scenario: Scenario, task: Task) -> None:
        self._scenario, config = scenario, scenario.config
        self._attack = attack = config.attack
        self._sites = {name: Site(config, index) for name, index in scenario.indices.items()}
        self._sources, self._targets = (
            [task.schema.class_index(ref) for ref in refs if task.schema.task != "regression"]
            for refs in (attack.source, attack.target)
        )
        self._goal = goal_of(attack)
        self.backdoor_target = self._targets[0] if self._goal == "backdoor" and attack.malicious else None
        # A flipper that holds nothing to flip sends honest updates.
        self._armed = np.ones(config.federation.clients, bool)
        if self._sources and only_relabels(attack):
            rows = partition(task, config.data, config.federation.clients, config.seed)
            for index in np.flatnonzero(scenario.malicious).tolist():
                labels = Site(config, index).labels(task.schema, task.train.labels[rows[index]])
                self._armed[index] = attack.portion > 0 and has_class(labels, self._sources).any()

    def description(self) -> dict[str, Any]:
        flips = zip(self._sources, self._targets, strict=False) if self._goal == "flip" else ()
        return {
            "malicious": self._scenario.malicious_names(),
            "attack": self._attack.name,
            "start": self._attack.start,
            "flips": [list(flip) for flip in flips],
        }

    def absent(self, number: int) -> list[str]:
        away = [name for name, site in self._sites.items() if site.groups and site.is_away(number)]
        gone = self._attack.absent and number >= self._attack.start
        return away + self._scenario.malicious_names() if gone else away

    def poisoned(self, client: str, number: int) -> bool:
        return bool(self._armed[self._scenario.indices[client]]) and self._scenario.attacks(client, number)

    def label(self, line: Line) -> None:
        for update in line["updates"]:
            update["poisoned"] = self.poisoned(update["client"], line["round"])
