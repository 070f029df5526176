"""The scores that suit each kind of task, from a model's outputs on the test set."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcouple import plugins
from fedcouple.errors import FedcoupleError
from fedcouple.tasks.task import Schema, visible

MAX_METRICS = 100


def rounded(value: float) -> float | None:
    """JSON has no NaN."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _by_class(hits: np.ndarray, held: np.ndarray, named: np.ndarray) -> dict[str, Any]:
    """None for a class that has no test example."""
    return {
        "recall": [round(float(h / n), 6) if n else None for h, n in zip(hits, held, strict=True)],
        "f1": [
            round(float(2 * h / (n + m)), 6) if n else None for h, n, m in zip(hits, held, named, strict=True)
        ],
    }


def class_scores(labels: np.ndarray, predictions: np.ndarray, classes: int) -> dict[str, Any]:
    """Accuracy, and each class's recall and F1. With several labels an example, all must be right."""
    right = labels == predictions
    if labels.ndim == 1:
        counts = [np.bincount(some, minlength=classes) for some in (labels[right], labels, predictions)]
    else:
        counts = [some.sum(axis=0, dtype=np.int64) for some in (labels * right, labels, predictions)]
    return {"accuracy": round(float(right.reshape(len(labels), -1).all(axis=1).mean()), 6)} | _by_class(
        *counts
    )


def predictions_of(schema: Schema, outputs: np.ndarray) -> np.ndarray:
    """In the form of the labels."""
    if schema.task == "multi-class":
        return outputs.argmax(axis=1)
    if schema.task == "regression":
        return outputs.astype(np.float64) * schema.target_scale + schema.target_offset
    return (outputs[:, 0] > 0 if schema.task == "binary" else outputs > 0).astype(np.int64)


def task_metrics(schema: Schema, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    if schema.task == "multi-class" or not np.isfinite(outputs).all():
        return {}
    from sklearn import metrics  # slow to import

    predictions = predictions_of(schema, outputs)
    if schema.task == "binary":
        return {"auc": metrics.roc_auc_score(labels, outputs[:, 0]) if np.ptp(labels) else math.nan}
    if schema.task == "multi-label":
        return {
            f"{average}-f1": metrics.f1_score(labels, predictions, average=average, zero_division=math.nan)
            for average in ("micro", "macro")
        }
    return {
        "rmse": metrics.root_mean_squared_error(labels, predictions),
        "mae": metrics.mean_absolute_error(labels, predictions),
        "r2": metrics.r2_score(labels, predictions) if len(labels) > 1 else math.nan,
    }


def own_metrics(name: str, schema: Schema, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The user's function gets logits, or a regression's values in the targets' units."""
    if schema.task == "regression":
        outputs = predictions_of(schema, outputs)
    if schema.outputs == 1:
        outputs, labels = outputs.ravel(), labels.ravel()
    try:
        found = plugins.load(name)(outputs.copy(), np.array(labels))
        if not isinstance(found, Mapping) or len(found) > MAX_METRICS:
            raise TypeError(f"it must return a dict of at most {MAX_METRICS} numbers")
        return {visible(str(key)): float(value) for key, value in found.items()}
    except Exception as error:
        raise FedcoupleError(
            f"model.metrics: calling {name}(outputs, labels) raised {type(error).__name__}: {error}"
        ) from error
