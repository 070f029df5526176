"""Scores defences on many federations, on every core."""

import logging
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from fedcouple.config import Data, Names, Section
from fedcouple.errors import FedcoupleError
from fedcouple.server.catalogue import FILTER
from fedcouple.studies.wild.defences import DEFAULTS, VALIDATED, builder
from fedcouple.studies.wild.federation import Federation, Kind
from fedcouple.studies.wild.play import play, play_plainly
from fedcouple.studies.wild.problems import EXAMPLES, Images
from fedcouple.tasks.loading import load_task

Row = dict[str, Any]  # one defence on one federation


class Settings(Section):
    first_seed: Annotated[int, Field(ge=0)] = 13_000
    federations: Annotated[int, Field(ge=1, le=100_000)] = 200
    defences: Names = DEFAULTS


@cache
def load_images(name: str, fashion_mnist: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Fashion-MNIST comes at 14×14, from the given folder or else by download."""
    task = load_task(Data(name=name, path=fashion_mnist if name == "fashion-mnist" else None))
    inputs = task.schema.features(np.concatenate([task.train.inputs[:EXAMPLES], task.test.inputs])[:EXAMPLES])
    labels = np.concatenate([task.train.labels[:EXAMPLES], task.test.labels])[:EXAMPLES]
    if name == "fashion-mnist":
        inputs = inputs.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4))
    return inputs.reshape(len(inputs), -1), labels


def score(seed: int, defences: Sequence[str], images: Images, kind: Kind | None = None) -> list[Row]:
    """Each defence's harm without an attack, and what the attack costs in spite of it."""
    federation = Federation(seed, kind or Kind.draw(seed), images)
    accuracy = play_plainly(federation, "clean")[0]
    recall, undefended = (play_plainly(federation, mode)[1] for mode in ("absent", "attacked"))
    rows = []
    for name in defences:
        build, audited = builder(name), name in (FILTER, VALIDATED)
        row = {"seed": seed, **asdict(federation.kind), "defence": name, "undefended": recall - undefended}
        try:
            clean = play(federation, build(federation), "clean", audited=audited)
            attacked = play(federation, build(federation), "attacked", audited=audited)
        except (FedcoupleError, ValueError) as error:  # such as a rule that needs an output layer
            rows.append(row | {"error": str(error)})
            continue
        rows.append(
            row
            | {
                "accuracy_lost": accuracy - clean.accuracy,
                "recall_lost": recall - attacked.recall,
                "kept_out": clean.kept_out,
                "down_weighted": clean.down_weighted,
                "coupled": clean.coupled,
                "accused_when_clean": max(clean.honest_banned, clean.honest_accused),
                "banned_under_attack": attacked.honest_banned,
                "accused_under_attack": attacked.honest_accused,
            }
        )
    return rows


def _prepare_worker() -> None:
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    threadpool_limits(1)


def score_all(settings: Settings, images: Images) -> Iterator[list[Row]]:
    """The rows of each federation in turn."""
    for name in settings.defences:
        builder(name)
    images("fashion-mnist")  # any download happens once, and here
    seeds = range(settings.first_seed, settings.first_seed + settings.federations)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count() or 1, len(seeds)), context, _prepare_worker) as pool:
        try:
            yield from pool.map(partial(score, defences=settings.defences, images=images), seeds)
        finally:
            pool.shutdown(cancel_futures=True)
