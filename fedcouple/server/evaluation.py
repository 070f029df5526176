"""Scores the global model on the server's test set."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcouple.config import Config, Model
from fedcouple.defence.layout import Arrays
from fedcouple.scenario.trigger import stamped
from fedcouple.seeds import stream
from fedcouple.server.scores import class_scores, own_metrics, predictions_of, rounded, task_metrics
from fedcouple.tasks.losses import Loss, loss_of
from fedcouple.tasks.models import seeded_model
from fedcouple.tasks.task import Examples, Schema, Task
from fedcouple.tasks.tuning import for_evaluation, pick_device, tuned
from fedcouple.tasks.weights import load_arrays

BATCH_VALUES = 50_000  # of input: a small network's activations then stay in the cache
_workers = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))


def initial_model(config: Config, schema: Schema) -> nn.Module:
    model = seeded_model(config, schema, int(stream(config.seed, "model").integers(2**63)))
    return tuned(model, schema.shape, pick_device(config.engine.device))


@torch.inference_mode()
def _outputs_of(model: nn.Module, schema: Schema, inputs: np.ndarray) -> np.ndarray:
    # One example goes twice: a model that calls `squeeze()` or uses batch statistics needs two.
    features = schema.features(inputs if len(inputs) > 1 else inputs[[0, 0]])
    outputs = model(torch.from_numpy(features).to(next(model.parameters()).device))
    return outputs.reshape(len(features), -1)[: len(inputs)].float().cpu().numpy()


def losses_of(model: nn.Module, arrays: Arrays, schema: Schema, examples: Examples, loss: Loss) -> np.ndarray:
    """The training loss: of each example, where it gives one for each."""
    load_arrays(model, arrays)
    batches = np.array_split(examples.inputs, -(-len(examples) // 256))
    outputs = np.concatenate([_outputs_of(model.eval(), schema, batch) for batch in batches])
    return loss.each(torch.from_numpy(outputs), torch.from_numpy(schema.targets(examples.labels))).numpy()


class Evaluator:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        backdoor_target: int | None = None,
        *,
        model_settings: Model | None = None,
    ) -> None:
        self._model, self._task, self._backdoor_target = model, task, backdoor_target
        self._settings = model_settings or Model()
        self._device = next(model.parameters()).device
        self._batch = int(np.clip(BATCH_VALUES // np.prod(task.schema.shape), 16, 1024))
        if self._device.type == "cuda":
            self._batch *= 16

    def evaluate(
        self, arrays: Arrays, trigger: np.ndarray | None = None
    ) -> tuple[dict[str, Any], list[list[int]]]:
        """The scores, and the confusion matrix's cells above 0 as (label, prediction, count).

        `trigger` is the backdoor's pattern, where the attackers have optimised it.
        """
        load_arrays(self._model, arrays)
        test, schema, settings = self._task.test, self._task.schema, self._settings
        probe = torch.from_numpy(schema.features(test.inputs[:2])).to(self._device)
        model, labels = for_evaluation(self._model, probe), np.asarray(test.labels)
        scores: dict[str, Any] = {}
        if schema.task == "multi-class" and not (settings.loss or settings.metrics):
            predictions = self._predict(model, test.inputs)  # without holding every logit
        else:
            outputs = self._in_batches(partial(_outputs_of, model, schema), test.inputs)
            predictions, scores["metrics"] = predictions_of(schema, outputs), self._metrics(outputs, labels)
        classes = len(schema.classes)
        if schema.task != "regression":
            scores |= class_scores(labels, predictions, classes)
        if not schema.has_one_label:
            return scores, []
        if (target := self._backdoor_target) is not None:
            triggered = self._predict(model, stamped(test.inputs[labels != target], trigger))
            scores["attack_success"] = round(float(np.mean(triggered == target)), 6)
        cells, counts = np.unique(labels * classes + predictions, return_counts=True)
        return scores, np.stack([cells // classes, cells % classes, counts], axis=1).tolist()

    def _metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
        schema, own = self._task.schema, self._settings.metrics
        found = task_metrics(schema, outputs, labels)
        if own and np.isfinite(outputs).all():  # a wrecked model is a result, and must not stop the run
            found |= own_metrics(own, schema, outputs, labels)
        loss = loss_of(self._settings, schema)
        pairs = zip(
            *(torch.from_numpy(a).split(1024) for a in (outputs, schema.targets(labels))), strict=True
        )
        found.setdefault("loss", sum(loss(*pair).item() * len(pair[0]) for pair in pairs) / len(labels))
        return {name: rounded(value) for name, value in found.items()}

    def _predict(self, model: nn.Module, inputs: np.ndarray) -> np.ndarray:
        schema = self._task.schema
        return self._in_batches(
            lambda batch: predictions_of(schema, _outputs_of(model, schema, batch)), inputs
        )

    def _in_batches(self, function: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray) -> np.ndarray:
        batches = np.split(inputs, range(self._batch, len(inputs), self._batch))
        return np.concatenate(list(_workers.map(function, batches)))
