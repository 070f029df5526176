"""The few numbers that are kept of each update. The filter, the audit and the report read only these."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from fedcouple.coupling.pull import pull_from_products
from fedcouple.coupling.sketch import fold, project_rows
from fedcouple.defence.head import Head
from fedcouple.defence.layers import LayerSketcher
from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.updates import BLOCK_VALUES, EVERY, Updates

ALL_PAIRS_UP_TO = 100  # classes; with more, only the rows that an update moved most are compared
SHORTLIST = 16
SKETCH_WIDTH = 64
SAMPLED_VALUES = 1 << 16  # of the weight matrices together, unless there are very many of them
TINY = 1e-30


@dataclass(frozen=True)
class Evidence:
    """One round. Arrays have one entry for each client along their first axis.

    With C classes, m is C, or SHORTLIST past ALL_PAIRS_UP_TO. Without an output layer both are 0.
    """

    clients: list[str]
    population: int  # how many clients could have been sampled
    norms: np.ndarray
    layer_norms: np.ndarray  # × weight matrices
    growth: np.ndarray  # mean cosine between a matrix and the update to it
    sketch: np.ndarray  # × SKETCH_WIDTH: the whole update
    row_sketches: np.ndarray  # × C × width: the update to each class's output row
    rise: np.ndarray  # × C: the update to each class's bias, or the sum of that to its row
    shortlist: np.ndarray  # × m: the classes that `response` and `pull` are indexed by
    response: np.ndarray  # × m × m: ⟨Δ_c, w_d⟩, with the rows w centred and of unit mean size
    pull: np.ndarray  # × m × m: class pull
    head_norms: np.ndarray
    # Where the global model stood, in the terms of `sketch` and `rise`. They have no axis of clients.
    model_sketch: np.ndarray
    model_offsets: np.ndarray
    classifies: bool  # see `Head`
    estimated: bool = False  # the model's position is a sum of steps, and so is known only up to a constant
    # Every value, by the server's secret projection. Noised updates have no layers, nor have those of 0.2.
    layers: list[str] = field(default_factory=list)
    layer_sketches: np.ndarray = field(default_factory=lambda: np.zeros(0))  # × layers × width
    model_layer_sketch: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def shape(self) -> list[int]:
        """Equal for models whose evidence can be compared. Without layer sketches it is shorter."""
        return [self.layer_norms.shape[1], *self.row_sketches.shape[1:], *self.layer_sketches.shape[1:]]

    @property
    def classes(self) -> int:
        return int(self.rise.shape[1])


class Readable(Protocol):
    """Updates as the observer may see them. It reads no value twice."""

    layout: Layout
    base: Arrays
    clients: list[str]

    def array(self, name: str, rows: slice = ..., values: slice = ...) -> np.ndarray: ...


def _sampled_values(layout: Layout) -> dict[str, slice]:
    """An even sample of each weight matrix, on a stride that visits all of its rows and columns."""
    sizes = {name: span.stop - span.start for name, span in layout.spans.items() if span.stop > span.start}
    names = [name for name in sizes if len(layout.shapes[name]) > 1] or list(sizes)
    budget = max(SAMPLED_VALUES // len(names), 2048)
    sample = {}
    for name in names:
        step = math.ceil(sizes[name] / budget)
        while math.gcd(step, sizes[name]) > 1:
            step += 1
        sample[name] = slice(None, None, step)
    return sample


class Observer:
    """Turns a round's updates into evidence."""

    def __init__(self, layout: Layout, head: Head | None, secret: int) -> None:
        self.head = head
        self._sketcher = LayerSketcher(layout, secret)
        self._sample = _sampled_values(layout)

    def observe(self, updates: Readable, norms: np.ndarray, population: int) -> Evidence:
        fields, samples = self._output_layer(updates)
        count = len(updates.clients)
        layer_norms, growth = np.zeros((2, count, len(self._sample)), np.float32)
        sketch = np.zeros((count, SKETCH_WIDTH), np.float32)
        for layer, (name, values) in enumerate(self._sample.items()):
            sample = samples[name] if name in samples else updates.array(name, EVERY, values)
            weights = updates.base[name][values].astype(sample.dtype)
            size = np.sqrt(np.vecdot(sample, sample))
            layer_norms[:, layer] = size * values.step**0.5
            growth[:, layer] = sample @ weights / (size * np.linalg.norm(weights) + TINY)
            sketch += fold(sample, SKETCH_WIDTH, salt=layer) * values.step**0.5
        model_sketch, model_offsets = self.position(updates.base)
        evidence = Evidence(
            clients=list(updates.clients),
            population=population,
            norms=norms.astype(np.float32),
            layer_norms=layer_norms,
            growth=growth.mean(axis=1),
            sketch=sketch,
            model_sketch=model_sketch,
            model_offsets=model_offsets,
            classifies=bool(self.head and self.head.classifies),
            estimated=False,
            **fields,
        )
        if not isinstance(updates, Updates):
            return evidence
        each, model = self._sketcher.sketch(updates)
        return replace(evidence, layer_sketches=each, model_layer_sketch=model, layers=self._sketcher.labels)

    def position(self, model: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The sketch and the offsets of a model with flat arrays."""
        sketch, offsets = np.zeros(SKETCH_WIDTH, np.float32), np.zeros(0)
        for layer, (name, values) in enumerate(self._sample.items()):
            sketch += fold(model[name][None, values], SKETCH_WIDTH, salt=layer)[0] * values.step**0.5
        if head := self.head:
            offsets = (
                head.offsets(model[head.bias]) if head.bias else head.rows(model[head.weight]).sum(axis=1)
            )
        return sketch, offsets.astype(np.float32)

    def _output_layer(self, updates: Readable) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The evidence on the output layer, and that layer's part of the sample."""
        count, head = len(updates.clients), self.head
        classes = head.classes if head else 0
        listed = classes if classes <= ALL_PAIRS_UP_TO else SHORTLIST
        width = min(head.inputs, max(8, min(SKETCH_WIDTH, 2048 // classes))) if head else 0
        row_sketches = np.zeros((count, classes, width), np.float32)
        response, pull = np.zeros((2, count, listed, listed), np.float32)
        rise, head_norms = np.zeros((count, classes), np.float32), np.zeros(count, np.float32)
        shortlist = np.tile(np.arange(listed, dtype=np.int32), (count, 1))
        samples = {}
        if head:
            weights = head.rows(updates.base[head.weight]).astype(updates.layout.dtype)
            weights -= weights.mean(axis=0)
            unit = np.linalg.norm(weights) / classes**0.5 + TINY
            parts = []
            batch = max(1, BLOCK_VALUES // weights.size)
            for start in range(0, count, batch):
                some = slice(start, start + batch)
                flat = updates.array(head.weight, some)
                parts.append(flat[:, self._sample.get(head.weight, slice(0))].copy())
                moved, compared = head.rows(flat), weights
                row_sketches[some] = sketches = project_rows(moved, width)
                if not head.bias:
                    rise[some] = moved.sum(axis=2)
                if listed < classes:
                    energy = np.vecdot(sketches, sketches)
                    head_norms[some] = np.sqrt(energy.sum(axis=1))
                    shortlist[some] = np.sort(np.argpartition(energy, -listed)[:, -listed:])
                    moved = moved[np.arange(len(flat))[:, None], shortlist[some]]
                    compared = weights[shortlist[some]]
                else:
                    head_norms[some] = np.sqrt(np.vecdot(moved, moved).sum(axis=1))
                products = moved @ compared.mT
                response[some] = products / unit
                pull[some] = pull_from_products(products, compared @ compared.mT)
            samples[head.weight] = np.concatenate(parts)
            if head.bias:
                offsets = updates.array(head.bias)
                rise[:] = head.offsets(offsets)
                samples[head.bias] = offsets[:, self._sample.get(head.bias, slice(0))]
        fields = {
            "row_sketches": row_sketches,
            "rise": rise,
            "shortlist": shortlist,
            "response": response,
            "pull": pull,
            "head_norms": head_norms,
        }
        return fields, samples
