"""Times `audit` and `report` on generated runs, and weighs their records: python benchmarks/reports.py"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from fedcouple.defence.layout import Layout
from fedcouple.defence.pipeline import Pipeline
from fedcouple.defence.rules.base import Mean
from fedcouple.defence.updates import Updates
from fedcouple.report.audit import audit
from fedcouple.report.page import write_report
from fedcouple.runs.folder import Checkpoint, RunFolder
from fedcouple.runs.lines import line_of
from fedcouple.runs.storage import pack, write_json
from fedcouple.runs.writer import RunWriter

FEATURES = 64


@dataclass(frozen=True)
class Size:
    clients: int
    per_round: int
    rounds: int
    classes: int


SIZES = (
    Size(30, 10, 50, 10),
    Size(100, 10, 200, 10),
    Size(100, 10, 200, 62),
    Size(100, 100, 200, 10),
    Size(100, 100, 200, 62),
    Size(1000, 100, 50, 10),
    Size(100, 10, 50, 1000),
)


def generate(path: Path, size: Size) -> RunFolder:
    """An undefended softmax regression on Gaussian classes. Late on, a fifth of the clients flip 1 to 2."""
    rng, classes = np.random.default_rng(0), size.classes
    centres = 0.5 * rng.standard_normal((classes, FEATURES), np.float32)
    model = {"out.weight": centres.copy(), "out.bias": -0.5 * (centres**2).sum(axis=1)}
    labels = np.tile(np.arange(classes), max(1, 200 // classes))
    layout, pipeline = Layout(model), Pipeline(Mean(), seed=0)
    pipeline.fit(layout)

    def predicted() -> tuple[np.ndarray, np.ndarray]:
        inputs = centres[labels] + rng.standard_normal((len(labels), FEATURES), np.float32)
        return inputs, softmax(inputs @ model["out.weight"].T + model["out.bias"], axis=1)

    def trained(flips: bool) -> dict[str, np.ndarray]:
        inputs, errors = predicted()
        errors[np.arange(len(labels)), np.where(flips & (labels == 1), 2, labels)] -= 1
        steps = {"out.weight": errors.T @ inputs, "out.bias": errors.sum(axis=0)}
        return {name: (model[name] - steps[name] / len(labels)).ravel() for name in model}

    writer = RunWriter(RunFolder.create(path, {"strategy": {"name": "fedavg"}}), history_megabytes=0)
    for number in range(1, size.rounds + 1):
        seated = np.sort(rng.choice(size.clients, size.per_round, replace=False))
        models = [trained(client < size.clients / 5 and number > 0.8 * size.rounds) for client in seated]
        base = {name: array.ravel() for name, array in model.items()}
        updates = Updates(layout, base, [f"client-{client}" for client in seated], models)
        following, result = pipeline.run(
            number, updates, [1.0] * len(seated), seats=len(seated), population=size.clients
        )
        model = following or model
        guesses = predicted()[1].argmax(axis=1)
        recall = np.bincount(labels, guesses == labels) / np.bincount(labels)
        line = line_of(result) | {"accuracy": recall.mean(), "recall": recall.tolist()}
        writer.append(line, result.evidence, pack(vars(Checkpoint(number, model, {}, []))))
    cells, counts = np.unique(np.stack([labels, guesses], axis=1), axis=0, return_counts=True)
    write_json(path / "confusion.json", {"round": number, "cells": np.column_stack([cells, counts]).tolist()})
    writer.complete(model, [])
    writer.close()
    return writer.folder


def measure(sizes: Sequence[Size] = SIZES) -> list[dict[str, Any]]:
    """A row for each size. Times are CPU seconds, and the report's include its own audit."""
    rows = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as parent:
            folder = generate(Path(parent) / "run", size)
            started = time.process_time()
            audit(folder)
            audited = time.process_time()
            page = write_report([folder.path])
            reported = time.process_time()
            evidence = sum(file.stat().st_size for file in (folder.path / "evidence").iterdir())
            rows.append(
                vars(size)
                | {
                    "audit s": round(audited - started, 2),
                    "report s": round(reported - audited, 2),
                    "report MB": round(page.stat().st_size / 1e6, 2),
                    "evidence MB": round(evidence / 1e6, 1),
                }
            )
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the two smallest sizes")
    table = measure(SIZES[:2] if parser.parse_args().quick else SIZES)
    for cells in (table[0].keys(), *(row.values() for row in table)):
        print("".join(f"{cell:>13}" for cell in cells))
