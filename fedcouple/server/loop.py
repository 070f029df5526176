"""Runs one job's rounds. Each round is evaluated and recorded while the next one trains."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedcouple.defence.layout import Arrays
from fedcouple.defence.pipeline import RoundResult
from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import Checkpoint, Line, RunFolder
from fedcouple.runs.ledger import restore_charges, save_charges
from fedcouple.runs.lines import line_of
from fedcouple.runs.storage import pack, write_json
from fedcouple.runs.writer import RunWriter, recording_failure
from fedcouple.scenario.trigger import LEARNED
from fedcouple.scenario.truth import Scenario
from fedcouple.server.catalogue import build_strategy
from fedcouple.server.clients import ClientPool, NamedGrid
from fedcouple.server.coalition import Relay
from fedcouple.server.direct_grid import DirectGrid
from fedcouple.server.evaluation import Evaluator, initial_model
from fedcouple.server.ground_truth import GroundTruth
from fedcouple.server.jobs import Job
from fedcouple.server.overseer import Overseer
from fedcouple.server.strategy_state import StrategyState
from fedcouple.strategies.codec import to_record
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.weights import arrays_of, load_arrays

CONFUSION_SECONDS = 0.5  # between writes of the latest matrix, which faster rounds would wait for


def run_job(
    grid: Grid, job: Job, pool: ClientPool, scenario: Scenario | None = None, overseer: Overseer | None = None
) -> None:
    """Without a scenario, sampling and noise come from OS entropy and no ground truth is recorded."""
    folder, history = RunFolder(job.out), job.config.engine.history_megabytes
    with recording_failure(job.out), contextlib.closing(RunWriter(folder, history)) as writer:
        _Run(NamedGrid(grid, pool), job, writer, scenario).finish(overseer)


class _Run:
    def __init__(self, grid: NamedGrid, job: Job, writer: RunWriter, scenario: Scenario | None) -> None:
        self.grid, self.config, self.writer = grid, job.config, writer
        self._clients_share_torch = isinstance(grid.inner, DirectGrid) and grid.inner.in_process
        self._confusion_due = 0.0
        task = shared_task(self.config.data)
        self.truth = GroundTruth(scenario, task) if scenario else None
        self.relay = Relay(scenario)
        if self.truth:
            writer.folder.describe(truth=self.truth.description())
        self.strategy = build_strategy(
            self.config,
            task,
            fraction_train=1e-9,  # so that the minimum is the number of seats
            min_train_nodes=self.config.federation.per_round,
            sampler=scenario.sample if scenario else None,
            seed=self.config.seed if scenario else None,
        )
        self.strategy.waits_for_nodes = False
        self.strategy.require_exact_replies()
        self.imported = StrategyState(self.strategy.aggregator) if self.strategy.aggregator else None
        network = initial_model(self.config, task.schema)
        target = self.truth.backdoor_target if self.truth else None
        self.evaluator = Evaluator(network, task, target, model_settings=self.config.model)
        self.done, self.pardoned = 0, list[str]()
        self.model: Arrays = arrays_of(network)
        if checkpoint := writer.folder.checkpoint():
            load_arrays(network, checkpoint.model)  # raises unless it fits
            self.model = {name: checkpoint.model[name] for name in self.model}
            self._continue_from(checkpoint)
        self.charged = None if scenario else self.strategy.pipeline.privacy  # noise that cannot be redrawn
        if self.charged:
            restore_charges(writer.folder, self.charged)

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        self.done = checkpoint.round
        recorded = self.writer.folder.evidence(until=self.done, skip_damaged=True)
        self.strategy.pipeline.restore(checkpoint.defence, recorded)
        self.relay.restore(checkpoint.coalition)
        if self.imported and "aggregator" in checkpoint.defence:
            self.imported.restore(checkpoint.defence["aggregator"])
        self.pardoned = self.config.federation.pardon
        granted = checkpoint.pardoned if self.writer.folder.own_rounds() else []
        for client in set(self.pardoned) - set(granted):
            self.strategy.lift_ban(client)

    def finish(self, overseer: Overseer | None) -> None:
        recorded: Future[None] | None = None
        with ThreadPoolExecutor(1) as background:
            for number in range(self.done + 1, self.config.federation.rounds + 1):
                if overseer:
                    overseer.before_round(self.strategy.coordinator)
                result, line = self._train(number)
                if overseer:
                    line |= overseer.after_round(result)
                checkpoint = self._checkpoint(number, line)
                score: Callable[[], Any] = partial(self._score, number, self.model, self.relay.memory)
                if self._clients_share_torch:  # a model that draws random numbers would take theirs
                    score = partial(tuple, score())
                if recorded:
                    recorded.result()
                recorded = background.submit(self._record, result, line, score, checkpoint)
        if recorded:
            recorded.result()
        self.writer.complete(self.model, self.strategy.banned)

    def _train(self, number: int) -> tuple[RoundResult, Line]:
        strategy, federation = self.strategy, self.config.federation
        absent = self.truth.absent(number) if self.truth else ()
        self.grid.left_out = {*federation.exclude, *absent, *strategy.banned}
        instructions = strategy.configure_train(number, to_record(self.model), ConfigRecord(), self.grid)
        if self.imported:  # Flower's strategies shuffle them without a seed, and sum replies in that order
            instructions = sorted(instructions, key=lambda instruction: instruction.metadata.dst_node_id)
        instructions = self.relay.brief(self.grid, instructions, number)
        replies = self.grid.send_and_receive(instructions, timeout=federation.deadline)
        self.relay.debrief(replies)
        started = time.perf_counter()
        strategy.aggregate_train(number, replies)
        elapsed = time.perf_counter() - started
        if self.charged:
            save_charges(self.writer.folder, self.charged)
        result, self.model = strategy.last_round, strategy.model
        assert result is not None
        line = line_of(result) | {"server_seconds": round(elapsed, 5)}
        if self.truth:
            self.truth.label(line)
            # Simulated clients are our own code: if all of them fail, so would the rest of the run.
            if result.verdicts and all(reply.has_error() for reply in replies):
                reason = replies[0].error.reason if replies else "no reply before federation.deadline"
                raise FedcoupleError(f"Every client failed in round {number}: {str(reason)[-1500:]}")
        return result, line

    def _checkpoint(self, number: int, line: Line) -> bytes:
        """Adds to the line what the checkpoint lacks."""
        defence = self.strategy.pipeline.state()
        if self.imported:
            defence["aggregator"] = self.imported.state()
            if notices := self.imported.notices():
                line["notices"] = [*line.get("notices", ()), *notices]
        return pack(vars(Checkpoint(number, dict(self.model), defence, self.pardoned, self.relay.state())))

    def _score(self, number: int, model: Arrays, memory: Arrays) -> tuple[Line, list[list[int]] | None]:
        federation = self.config.federation
        is_due = number >= min(federation.evaluate_from, federation.rounds)
        trigger = [memory[LEARNED]] if LEARNED in memory else []
        return self.evaluator.evaluate(model, *trigger) if is_due else ({}, None)

    def _record(self, result: RoundResult, line: Line, score: Callable[[], Any], checkpoint: bytes) -> None:
        scores, cells = score()
        is_last = result.number == self.config.federation.rounds
        if scores and (is_last or time.monotonic() > self._confusion_due):
            self._confusion_due = time.monotonic() + CONFUSION_SECONDS
            confusion = {"round": result.number, "cells": cells}
            write_json(self.writer.folder.path / "confusion.json", confusion, None)
        self.writer.append(line | scores, result.evidence, checkpoint)
