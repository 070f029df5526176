"""Finds a model's output layer from its arrays alone."""

import re
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, repeat

import numpy as np

from fedcouple.defence.layout import Layout
from fedcouple.errors import FedcoupleError

MAX_CLASSES = 100_000
_NEVER_OUTPUT = re.compile(
    r"embed|emb\b|wte|wpe|weight_[ih]h|recurrent|in_proj|qkv|c_attn|lora_|position", re.I
)
_VOCABULARY = re.compile(r"lm_head|vocab|predictions\.decoder", re.I)


class AmbiguousOutputLayerError(FedcoupleError, ValueError):
    pass


@dataclass(frozen=True)
class Head:
    """A linear layer, seen as one row for each class."""

    weight: str
    bias: str | None
    outputs: int
    inputs: int
    transposed: bool  # stored as inputs × outputs, as Keras does
    classifies: bool = True  # false where its shape says that the outputs may be values, tokens or features

    @property
    def classes(self) -> int:
        return max(self.outputs, 2)

    def rows(self, flat: np.ndarray) -> np.ndarray:
        """Flat weights, with any leading axes, as classes × inputs."""
        if self.transposed:
            return self._both_classes(flat.reshape(*flat.shape[:-1], self.inputs, self.outputs).mT)
        return self._both_classes(flat.reshape(*flat.shape[:-1], self.outputs, self.inputs))

    def offsets(self, flat: np.ndarray) -> np.ndarray:
        """Flat biases, with any leading axes, as one value for each class."""
        return self._both_classes(flat[..., None])[..., 0]

    def _both_classes(self, rows: np.ndarray) -> np.ndarray:
        """A single logit z is the two-class layer (−z/2, z/2)."""
        return np.concatenate([-rows, rows], axis=-2) / 2 if self.outputs == 1 else rows


def _fits(bias: str, weight: str, layout: Layout) -> bool:
    sides = layout.shapes[weight][:2] if len(layout.shapes[weight]) > 1 else (1,)
    return (layout.shapes[bias] or (1,)) in [(side,) for side in sides]


def _bias_by_position(weight: str, layout: Layout) -> list[str]:
    """The next array, or its counterpart where some matrices come first and all their biases after."""
    runs = [list(run) for _, run in groupby(layout.spans, key=lambda name: len(layout.shapes[name]))]
    matrices, following = next(pair for pair in pairwise([*runs, []]) if weight in pair[0])
    if len(matrices) == len(following) and all(map(_fits, following, matrices, repeat(layout))):
        return [following[matrices.index(weight)]]
    return following[:1] if weight == matrices[-1] else []


def _bias_of(weight: str, layout: Layout) -> str | None:
    """The vector that belongs to a weight, by name or else by position, if it fits one side of it."""
    sibling = re.sub(r"(weight|kernel)(?!.*(weight|kernel))", "bias", weight).replace("coef", "intercept")
    candidates = [sibling] if sibling != weight else _bias_by_position(weight, layout)
    return next((name for name in candidates if name in layout.spans and _fits(name, weight, layout)), None)


def _orientation(weight: str, layout: Layout) -> bool | None:
    """Whether a matrix is transposed, as far as its own name and bias tell."""
    shape, bias = layout.shapes[weight], _bias_of(weight, layout)
    if bias and shape[0] != shape[1]:
        return (layout.shapes[bias] or (1,))[0] == shape[1]
    if re.search("kernel|coefs", weight):
        return True
    return False if re.search("weight|coef", weight) else None


def _looks_transposed(shapes: list[tuple[int, ...]]) -> bool:
    """For matrices with neither names nor biases: by how the last two chain, or else by the last one."""
    last = shapes[-1]
    if len(shapes) > 1 and (shapes[-2][1] == last[0]) != (shapes[-2][0] == last[1]):
        return shapes[-2][1] == last[0]
    return last[1] < last[0]  # there are usually fewer classes than features


def _linear_layers(layout: Layout) -> list[Head]:
    matrices = [name for name in layout.spans if len(layout.shapes[name]) == 2 and all(layout.shapes[name])]
    known = {name: _orientation(name, layout) for name in matrices}
    usual = next((value for value in reversed(known.values()) if value is not None), None)
    if usual is None and matrices:
        usual = _looks_transposed([layout.shapes[name] for name in matrices])
    layers = []
    for name in layout.spans:
        shape = layout.shapes[name]
        if name in known:
            transposed = bool(usual if known[name] is None else known[name])
            outputs, inputs = shape[::-1] if transposed else shape
            layers.append(Head(name, _bias_of(name, layout), outputs, inputs, transposed))
        elif len(shape) == 1 and "coef" in name:
            layers.append(Head(name, _bias_of(name, layout), 1, shape[0], transposed=False))
    return layers


def _is_inner(layer: Head, layers: list[Head]) -> bool:
    """Whether shapes give away a layer that no name does: an embedding, stacked gates or attention."""
    later = layers[layers.index(layer) + 1 :]
    if not layer.bias and any(other.bias for other in later):
        return True
    stacked = any(layer.outputs in (3 * other.inputs, 4 * other.inputs) for other in [layer, *later])
    return stacked and bool(later) and layer.weight.isdigit()


def _is_adapter(layer: Head, layers: list[Head]) -> bool:
    """The second half of a low-rank pair: no biases, and a waist narrower than both ends."""
    first = layers[max(layers.index(layer) - 1, 0)]
    waist = first.outputs == layer.inputs < min(first.inputs, layer.outputs)
    return waist and not (first.bias or layer.bias)


def _classifies(head: Head, layers: list[Head]) -> bool:
    """One output may be a regression. Outputs that match a side of an embedding are tokens or features."""
    embeddings = [layer for layer in layers if layer is not head and not layer.bias]
    matches = any(head.outputs in (layer.inputs, layer.outputs) for layer in embeddings)
    return head.outputs > 1 and not matches and not _VOCABULARY.search(head.weight)


def _unread(layers: list[Head], layout: Layout) -> list[Head]:
    """The layers whose outputs no other layer could take as its inputs."""
    possible = [a for a in layers if not _NEVER_OUTPUT.search(a.weight) and not _is_inner(a, layers)]
    possible = [a for a in possible if not _is_adapter(a, layers)]
    unread = [a for a in possible if not any(b is not a and b.inputs == a.outputs for b in layers)]
    if possible and (last := possible[-1]) not in unread:
        ends_model = next(reversed(layout.spans)) in (last.weight, last.bias)
        if ends_model and all(layer.outputs > last.outputs for layer in unread):
            return [last]  # its size matches some layer's inputs by chance
    return unread


def find_head(layout: Layout, name: str | None = None) -> Head | None:
    """The output layer, or None if none can be read. `name` is its weight's key, or "none"."""
    if name == "none":
        return None
    layers = _linear_layers(layout)
    if name is None:
        found = _unread(layers, layout)
    else:
        found = [layer for layer in layers if layer.weight in (name, f"{name}.weight")]
    if len(found) > 1 or (name is not None and not found):
        problem = "is ambiguous" if found else f"{name!r} is not a matrix of this model"
        candidates = ", ".join(f"{layer.weight!r} ({layer.outputs} outputs)" for layer in found or layers)
        choices = f"one of: {candidates}; or to 'none'" if candidates else "'none'"
        raise AmbiguousOutputLayerError(f"The output layer {problem}. Set output_layer to {choices}.")
    if not found or found[0].classes > MAX_CLASSES:
        return None
    return replace(found[0], classifies=_classifies(found[0], layers))
