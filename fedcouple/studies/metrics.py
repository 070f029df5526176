"""What a sweep can report of a cell."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedcouple.config import AttackSettings, Config, Strategy
from fedcouple.coupling.spectral import split
from fedcouple.defence.rules.base import shares
from fedcouple.defence.weights import WeightBound
from fedcouple.errors import SettingsError
from fedcouple.runs.folder import Line, RunFolder
from fedcouple.runs.lines import detection
from fedcouple.scenario.attacks import goal_of
from fedcouple.scenario.truth import Scenario
from fedcouple.server.ground_truth import GroundTruth
from fedcouple.studies.clean_success import clean_success
from fedcouple.studies.window import Window
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.partitions import partition


def reference_for(config: Config) -> Config:
    """The same run with the attackers left out, under plain averaging: what a defence can hope for."""
    attack = AttackSettings(malicious=config.attack.malicious, start=config.attack.start, absent=True)
    return config.model_copy(update={"attack": attack, "strategy": Strategy(name="fedavg")})


def undefended_poison(config: Config) -> float:
    """The weight that plain averaging would give poisoned updates. It follows from the seats and sizes."""
    task, scenario, bound = shared_task(config.data), Scenario(config), WeightBound()
    truth, rows = (
        GroundTruth(scenario, task),
        partition(task, config.data, config.federation.clients, config.seed),
    )
    present, total = sorted(scenario.indices.keys() - config.federation.exclude), 0.0
    for number in range(1, config.federation.rounds + 1):
        seated = sorted(scenario.sample(number, present, config.federation.per_round))
        weights = shares(bound.bound(seated, [len(rows[scenario.indices[client]]) for client in seated]))
        total += float(weights @ [truth.poisoned(client, number) for client in seated])
    return total


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


@dataclass(frozen=True)
class Measured:
    """A finished cell."""

    config: Config
    folder: RunFolder
    last_rounds: int
    window_rounds: int
    since: int  # rounds up to here ran under another strategy
    reference: Measured | None = None

    @cached_property
    def lines(self) -> list[Line]:
        return [line for line in self.folder.rounds() if line["round"] > self.since] or self.folder.rounds()

    @cached_property
    def victims(self) -> list[int]:
        schema = shared_task(self.config.data).schema
        return [schema.class_index(ref) for ref in self.config.attack.source if schema.task != "regression"]

    @cached_property
    def detection(self) -> dict[str, Any]:
        return detection(self.lines, self.folder.summary()["banned"], Scenario(self.config).malicious_names())

    def score(self, key: str) -> float | None:
        return _mean(line.get(key) for line in self.lines[-self.last_rounds :])

    def task_metric(self, name: str) -> float | None:
        return _mean(line.get("metrics", {}).get(name) for line in self.lines[-self.last_rounds :])

    def by_class(self, key: str, classes: Iterable[int]) -> list[float | None]:
        last = [line[key] for line in self.lines[-self.last_rounds :] if line.get(key)]
        return [_mean(scores[index] for scores in last) for index in classes]

    @property
    def others(self) -> list[int]:
        return [index for index in range(len(self.folder.about["classes"])) if index not in self.victims]

    def recall_lost(self) -> float | None:
        """With several flips, the worst victim's."""
        if self.reference is None or goal_of(self.config.attack) != "flip":
            return None
        both = (run.by_class("recall", self.victims) for run in (self.reference, self))
        losses = [
            hoped - got for hoped, got in zip(*both, strict=True) if hoped is not None and got is not None
        ]
        return max(losses, default=None)

    def accuracy_lost(self) -> float | None:
        hoped, got = self.reference.score("accuracy") if self.reference else None, self.score("accuracy")
        return None if hoped is None or got is None else hoped - got

    def harm(self) -> float | None:
        """By the attack's goal: recall lost, a backdoor's success above a clean model's, or accuracy lost."""
        goal, success = goal_of(self.config.attack), self.score("attack_success")
        if self.reference and success is not None:
            return success - clean_success(self.config, self.folder, self.reference.folder)
        return self.recall_lost() if goal == "flip" and self.config.attack.malicious else self.accuracy_lost()

    def kept_out(self) -> float | None:
        undefended = undefended_poison(self.config)
        return 1 - self.detection["poisoned_weight"] / undefended if undefended else None

    @cached_property
    def window(self) -> Window:
        return Window(self.config, self.folder, self.window_rounds, self.victims[0])


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


@dataclass(frozen=True)
class Metric:
    title: str
    measure: Callable[[Measured], float | None]
    format: str = ".3f"
    needs_reference: bool = False


METRICS = {
    "accuracy": Metric("Accuracy", lambda run: run.score("accuracy")),
    "victim-recall": Metric("Victim's recall", lambda run: _mean(run.by_class("recall", run.victims))),
    "victim-f1": Metric("Victim's F1", lambda run: _mean(run.by_class("f1", run.victims))),
    "rest-recall": Metric("Other classes' recall", lambda run: _mean(run.by_class("recall", run.others))),
    "attack-success": Metric("Backdoor success rate", lambda run: run.score("attack_success")),
    "recall-lost": Metric("Victim's recall lost", Measured.recall_lost, needs_reference=True),
    "accuracy-lost": Metric("Accuracy lost", Measured.accuracy_lost, needs_reference=True),
    "harm": Metric("Harm", Measured.harm, needs_reference=True),
    "kept-out": Metric("Poison kept out", Measured.kept_out, ".1%"),
    "honest-dropped": Metric(
        "Honest updates dropped",
        lambda run: _share(run.detection["honest_dropped"], run.detection["honest_updates"]),
        ".1%",
    ),
    "malicious-banned": Metric("Attackers banned", lambda run: run.detection["malicious_banned"], ".3g"),
    "honest-banned": Metric("Honest clients banned", lambda run: run.detection["honest_banned"], ".3g"),
    "server-ms": Metric(
        "Server time a round, ms",
        lambda run: 1000 * float(np.median([line["server_seconds"] for line in run.lines])),
        ".1f",
    ),
    "epsilon": Metric("Nominal ε", lambda run: run.lines[-1].get("privacy", {}).get("epsilon"), ".4g"),
    "poisoned-share": Metric("Poisoned share of the window", lambda run: _mean(run.window.poisoned), ".2f"),
    "definition-1": Metric(
        "Definition 1 holds", lambda run: found.coupled if (found := run.window.separation) else None, ".2g"
    ),
    "theorem-1": Metric(
        "Theorem 1's condition holds",
        lambda run: found.theorem_applies if (found := run.window.separation) else None,
        ".2g",
    ),
    "split-p": Metric("Label-free p-value", lambda run: split(run.window.rows).p_value),
    "cluster-agreement": Metric(
        "KMeans agrees with the truth", lambda run: run.window.cluster_agreement(), ".2f"
    ),
    "smaller-cluster-poisoned": Metric(
        "Poisoned share of the smaller cluster",
        lambda run: _mean(run.window.poisoned[run.window.in_smaller_cluster]),
        ".2f",
    ),
}


def metric_named(name: str) -> Metric:
    """One of METRICS, or for `metrics.KEY` that score of the task's or the user's own."""
    if (key := name.removeprefix("metrics.")) != name:
        return Metric(key, lambda run: run.task_metric(key), ".4g")
    if name not in METRICS:
        raise SettingsError([f"metrics: {name!r} is not one of {', '.join(METRICS)}, or metrics.KEY"])
    return METRICS[name]
