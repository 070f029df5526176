"""What an imported Flower strategy remembers between rounds, as JSON values and arrays.

Flower's strategies have no way to save themselves, and a checkpoint holds no pickle. So this keeps the
attributes that have changed since the strategy was built, and puts them back on a new one.
"""

import contextlib
import hashlib
import logging
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from fedcouple.runs.storage import pack
from fedcouple.strategies.codec import from_record, to_record
from fedcouple.strategies.coordinator import Coordinator

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, MetricRecord, ConfigRecord)}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_GENERATORS = {kind.__name__: kind for kind in (np.random.PCG64, np.random.MT19937)}
_NOT_STATE = (ModuleType, logging.Logger, Grid)


class _UnsavableError(Exception):
    pass


def _encoded(value: Any) -> Any:
    """A plain value as it is, and any other as [kind, ...]."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if kind is np.ndarray else "scalar", np.asarray(value)]
    if kind in (torch.Tensor, torch.nn.Parameter) and value.dtype != torch.bfloat16:
        return ["tensor", value.numpy(force=True), str(value.device)]
    if kind is ArrayRecord:
        return ["ArrayRecord", from_record(value)]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_encoded(item) for item in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, _encoded(list(value.items()))]
    if kind is defaultdict and value.default_factory in _DEFAULTS.values():
        return ["defaultdict", value.default_factory.__name__, _encoded(dict(value))]
    if kind is deque:
        return ["deque", _encoded(list(value)), value.maxlen]
    if kind is random.Random:
        return ["Random", _encoded(value.getstate())]
    if kind is np.random.Generator and type(value.bit_generator) in _GENERATORS.values():
        return ["Generator", value.bit_generator.state]
    raise _UnsavableError


def _decoded(saved: Any) -> Any:
    match saved:
        case ["array", values]:
            return values
        case ["scalar", values]:
            return values[()]
        case ["tensor", values, device]:
            return torch.tensor(values, device=device if torch.cuda.is_available() else "cpu")
        case ["ArrayRecord", arrays]:
            return to_record(arrays)
        case ["defaultdict", default, items]:
            return defaultdict(_DEFAULTS[default], _decoded(items))
        case ["deque", items, limit]:
            return deque(_decoded(items), limit)
        case ["Random", state]:
            (generator := random.Random()).setstate(_decoded(state))
            return generator
        case ["Generator", state]:
            (bits := _GENERATORS[state["bit_generator"]]()).state = state
            return np.random.Generator(bits)
        case [kind, items] if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(_decoded(items)))
        case [kind, items]:
            return _COLLECTIONS[kind](map(_decoded, items))
    return saved


def _saves_itself(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


class StrategyState:
    """Make it as soon as the strategy is built."""

    def __init__(self, strategy: object) -> None:
        self._name = type(strategy).__qualname__
        self._parts: dict[str, Any] = {}  # the objects that it was built with, by path
        self._find_parts("", strategy)
        self._initial = {path: _digest(value) for path, value in self._attributes()}
        self.lost: set[str] = set()  # the paths of what has changed and cannot be saved

    def _find_parts(self, path: str, value: Any) -> None:
        if isinstance(value, _NOT_STATE) or any(value is part for part in self._parts.values()):
            return
        if _saves_itself(value) or isinstance(value, Coordinator):
            self._parts[path] = value
        elif hasattr(value, "__dict__") and not callable(value) and not _can_save(value):
            self._parts[path] = value
            for name, attribute in vars(value).items():
                self._find_parts(f"{path}.{name}", attribute)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        parts = {id(part) for part in self._parts.values()}
        for path, part in self._parts.items():
            if isinstance(part, Coordinator):
                yield path, part.pipeline.state()
            elif _saves_itself(part):
                yield path, part.state_dict()
            else:
                for name, value in vars(part).items():
                    if id(value) not in parts and not isinstance(value, _NOT_STATE):
                        yield f"{path}.{name}", value

    def state(self) -> dict[str, Any]:
        changed = {}
        for path, value in self._attributes():
            if path not in self._initial or _digest(value) != self._initial[path]:
                self._initial.pop(path, None)  # so that large state is not hashed in every round
                try:
                    changed[path] = _encoded(value)
                except _UnsavableError:
                    self.lost.add(path[1:] or "state_dict()")
        return {"class": self._name, "changed": changed}

    def restore(self, state: dict[str, Any]) -> None:
        """The state of another class of strategy is left alone. Options keep their new values."""
        for path, saved in state["changed"].items() if state["class"] == self._name else ():
            part, (owner, _, name) = self._parts.get(path), path.rpartition(".")
            if isinstance(part, Coordinator):
                part.pipeline.restore(_decoded(saved))
            elif _saves_itself(part):
                part.load_state_dict(_decoded(saved))  # type: ignore[union-attr]
            elif owner in self._parts:
                attributes, value = vars(self._parts[owner]), _decoded(saved)
                if isinstance(attributes.get(name), torch.nn.Parameter):  # an optimiser may hold it too
                    attributes[name].data = value
                else:
                    attributes[name] = value

    def notices(self) -> list[str]:
        return [
            f"Checkpoints cannot hold the strategy's {path}, so a resumed run starts it afresh. "
            "Give the strategy state_dict() and load_state_dict() that use arrays and plain values."
            for path in sorted(self.lost)
        ]


def _can_save(value: Any) -> bool:
    with contextlib.suppress(_UnsavableError):
        _encoded(value)
        return True
    return False


def _digest(value: Any) -> object:
    """Changes when the value does, as far as can be seen of one that cannot be saved."""
    try:
        return hashlib.sha256(pack(_encoded(value))).digest()
    except _UnsavableError:
        return id(value), repr(value)
