"""Finds a model's output layer from its arrays alone."""

import re
from dataclasses import dataclass

import numpy as np

from fedcouple.defence.layout import Layout
from fedcouple.errors import FedcoupleError

MAX_CLASSES = 100_000
_NEVER_OUTPUT = re.compile(
    r"embed|emb\b|wte|wpe|weight_[ih]h|recurrent|in_proj|qkv|c_attn|lora_|position", re.I
)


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


def _bias_of(weight: str, layout: Layout) -> str | None:
    """The neighbouring vector that fits one side of the weight."""
    names = list(layout.spans)
    at = names.index(weight)
    sibling = re.sub(r"(weight|kernel)(?!.*(weight|kernel))", "bias", weight).replace("coef", "intercept")
    if sibling != weight:
        neighbours = [sibling] if sibling in layout.spans else []
    else:
        neighbours = names[at + 1 : at + 2]
    sides = layout.shapes[weight][:2] if len(layout.shapes[weight]) > 1 else (1,)
    return next((name for name in neighbours if (layout.shapes[name] or (1,)) in [(n,) for n in sides]), None)


def _orientation(weight: str, layout: Layout) -> bool | None:
    """Whether a matrix is transposed, as far as its own name and bias tell."""
    shape, bias = layout.shapes[weight], _bias_of(weight, layout)
    if bias and shape[0] != shape[1]:
        return (layout.shapes[bias] or (1,))[0] == shape[1]
    if re.search("kernel|coefs", weight):
        return True
    return False if re.search("weight|coef", weight) else None


def _linear_layers(layout: Layout) -> list[Head]:
    matrices = [name for name in layout.spans if len(layout.shapes[name]) == 2]
    known = {name: _orientation(name, layout) for name in matrices}
    habit = next((value for value in reversed(known.values()) if value is not None), None)
    if habit is None and matrices:
        last = layout.shapes[matrices[-1]]
        habit = last[1] < last[0]  # with nothing else to go by, there are fewer classes than features
    layers = []
    for name in layout.spans:
        shape = layout.shapes[name]
        if name in known:
            transposed = bool(habit if known[name] is None else known[name])
            outputs, inputs = shape[::-1] if transposed else shape
            layers.append(Head(name, _bias_of(name, layout), outputs, inputs, transposed))
        elif len(shape) == 1 and "coef" in name:
            layers.append(Head(name, _bias_of(name, layout), 1, shape[0], transposed=False))
    return layers


def _unread(layers: list[Head]) -> list[Head]:
    """The layers whose outputs no other layer could take as its inputs."""
    possible = [layer for layer in layers if not _NEVER_OUTPUT.search(layer.weight)]
    unread = [a for a in possible if not any(b is not a and b.inputs == a.outputs for b in layers)]
    last = possible[-1:]
    if last and last[0] not in unread and all(layer.outputs > last[0].outputs for layer in unread):
        return last  # its size matches some layer's inputs by chance
    return unread


def find_head(layout: Layout, name: str | None = None) -> Head | None:
    """The output layer, or None for a model without one. `name` is its weight's key, or "none"."""
    if name == "none":
        return None
    layers = _linear_layers(layout)
    if name is None:
        found = _unread(layers)
    else:
        found = [layer for layer in layers if layer.weight in (name, f"{name}.weight")]
    if len(found) > 1 or (name is not None and not found):
        problem = "is ambiguous" if found else f"{name!r} is not a matrix of this model"
        candidates = ", ".join(f"{layer.weight!r} ({layer.outputs} outputs)" for layer in found or layers)
        raise AmbiguousOutputLayerError(
            f"The output layer {problem}. Set output_layer to one of: {candidates}; or to 'none'."
        )
    if found and found[0].classes > MAX_CLASSES:
        raise FedcoupleError(
            f"The output layer has {found[0].classes:,} classes; the limit is {MAX_CLASSES:,}. "
            "Set output_layer to 'none' to screen without it."
        )
    return found[0] if found else None
