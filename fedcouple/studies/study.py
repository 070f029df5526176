"""A sweep's cells, the work that they still need, and their results."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from fedcouple.config import Config
from fedcouple.launch.simulation import worker_count
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.gaps import Cause, Gap, rounds_without_line
from fedcouple.studies.metrics import Measured, metric_named, reference_for
from fedcouple.studies.plan import Branch, Plan, branch_of
from fedcouple.studies.sweep_file import Cell, Sweep

START_SECONDS = 6.0
SERVER_SECONDS = 0.012  # for a round's messages, filter and records
MAX_TIMED = 8  # kinds of training; drawn settings can make each run its own


@dataclass(frozen=True)
class Result:
    cell: Cell
    folder: Path
    run: Measured | None
    values: dict[str, float | None]
    error: str = ""


class Study:
    def __init__(self, sweep: Sweep, store: Path) -> None:
        self.file, self.cells = sweep.file, sweep.cells
        self._metrics = {name: metric_named(name) for name in self.file.metrics}
        self._with_references = any(metric.needs_reference for metric in self._metrics.values())
        configs = [cell.config for cell in self.cells]
        configs += [reference_for(config) for config in configs if self._with_references]
        self.rounds_if_separate = sum(config.federation.rounds for config in configs)
        self.plan = Plan(store.absolute())
        self.plan.add(self._run_of(config) for config in configs)
        self.rounds_left = sum(stretch.rounds_left for stretch in self.plan.stretches)

    def _run_of(self, config: Config) -> tuple[Branch, int]:
        evaluated = None if self.file.evaluate_every_round else self.file.last_rounds
        return branch_of(config, evaluated, self.file.prefix_strategy), config.federation.rounds

    def estimate_seconds(self) -> float:
        """From the time that a cohort of clients takes here for each kind of training."""
        timed: dict[str, float] = {}
        total = 0.0
        for stretch in self.plan.stretches:
            config = stretch.config
            kind = repr((config.data.name, config.model, config.training.epochs, config.training.batch_size))
            if kind not in timed and len(timed) < MAX_TIMED:
                timed[kind] = _client_seconds(config)
            training = timed.get(kind, statistics.mean(timed.values())) * config.federation.per_round
            # Evaluating is about a third of a round's training.
            work = training * (1.35 if self.file.evaluate_every_round else 1.1) + SERVER_SECONDS
            total += stretch.rounds_left * work
        return START_SECONDS + total / worker_count([stretch.config for stretch in self.plan.stretches])

    def results(self) -> list[Result]:
        results = []
        for cell in self.cells:
            needed = [cell.config, *([reference_for(cell.config)] if self._with_references else [])]
            folders = [RunFolder(self.plan.folder(*self._run_of(config))) for config in needed]
            if problem := next(filter(None, map(_problem_with, folders)), None):
                results.append(Result(cell, folders[0].path, None, {}, problem))
                continue
            since = cell.config.attack.start - 1 if self.file.prefix_strategy else 0
            span = (self.file.last_rounds, cell.window, since)
            reference = Measured(needed[1], folders[1], *span) if self._with_references else None
            run = Measured(cell.config, folders[0], *span, reference)
            values = {name: metric.measure(run) for name, metric in self._metrics.items()}
            results.append(
                Result(
                    cell, folders[0].path, run, {k: v if v is None else float(v) for k, v in values.items()}
                )
            )
        return results


def _problem_with(folder: RunFolder) -> str | None:
    if (summary := folder.summary())["status"] != "completed":
        return str(summary.get("error", "it did not finish"))
    if missing := rounds_without_line(folder):
        return f"{Gap(Cause.NO_LINE, missing)} Delete {folder.path} to run it again."
    return None


def _client_seconds(config: Config) -> float:
    from fedcouple.client.app import batching, simulated_client  # loads torch, which a finished sweep spares
    from fedcouple.client.cohort import fit_together
    from fedcouple.tasks.weights import arrays_of

    on_cpu = config.model_copy(update={"engine": config.engine.model_copy(update={"device": "cpu"})})
    chosen = batching(settings := on_cpu.model_dump_json(by_alias=True))
    count = min(chosen.clients, config.federation.per_round) if chosen else 1
    clients = [simulated_client(settings, index, honest=True) for index in range(count)]
    arrays, started = arrays_of(clients[0].model), time.perf_counter()
    if chosen:
        fit_together(chosen, clients, arrays, 1)
    for client in clients:
        client.train(arrays, 1, config.training)
    return (time.perf_counter() - started) / count
