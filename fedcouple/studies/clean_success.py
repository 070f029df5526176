"""How often a trigger works on a model that nobody poisoned."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from fedcouple.config import Config
from fedcouple.runs.folder import RunFolder
from fedcouple.scenario.trigger import LEARNED
from fedcouple.tasks.loading import shared_task


def clean_success(config: Config, attacked: RunFolder, clean: RunFolder) -> float:
    """Of the attacked run's last trigger. An optimised one can fool a clean model as well."""
    checkpoint = attacked.checkpoint()
    trigger = dict(checkpoint.coalition.get("memory", ())).get(LEARNED) if checkpoint else None
    target = shared_task(config.data).schema.class_index(config.attack.target[0])
    settings = config.model_dump_json(by_alias=True, include={"data", "model", "engine"})
    return _success(settings, clean.path, target, None if trigger is None else tuple(trigger.tolist()))


@lru_cache(maxsize=64)
def _success(settings: str, run: Path, target: int, trigger: tuple[float, ...] | None) -> float:
    from fedcouple.server.evaluation import Evaluator, initial_model  # loads torch, which other metrics spare

    config = Config.model_validate_json(settings)
    task, pattern = shared_task(config.data), None if trigger is None else np.array(trigger, np.float32)
    evaluator = Evaluator(initial_model(config, task.schema), task, target)
    scores, _ = evaluator.evaluate(load_file(run / "model.safetensors"), pattern)
    return float(scores["attack_success"])
