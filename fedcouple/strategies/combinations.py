"""What stands inside or around a strategy, and the combinations that cannot be safe."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedcouple.errors import FedcoupleError

_ABSENT = object()
_SECURE_AGGREGATION = "flwr.server.workflow.secure_aggregation"
_DP_ADVICE = (
    "differential privacy there assumes that every sampled client is averaged, and the filter keeps "
    "clients out for what they sent. Use CouplingFilter(aggregator=DPFedAvg(...)), with DPFedAvg from "
    "fedcouple.strategies: it adds the noise before the filter looks, and keeps its ε."
)


def layers(strategy: Any, kind: type) -> list[Any]:
    """A strategy and those that it wraps, from the outside in."""
    found = [strategy]
    for layer in found:
        found += [v for v in vars(layer).values() if isinstance(v, kind) and all(v is not f for f in found)]
    return found


def is_flowers(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("flwr.")


@contextmanager
def replaced(target: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Gives an object other attributes for a while."""
    own = {name: vars(target).get(name, _ABSENT) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name, value in own.items():
            if value is _ABSENT:
                del vars(target)[name]
            else:
                vars(target)[name] = value


def pass_on(options: Mapping[str, Any], strategy: Any) -> None:
    """Sets FedAvg's options, given to the filter, on the strategy that it wraps."""
    for name, value in options.items():
        if not hasattr(strategy, name):
            raise TypeError(f"{name} has no meaning for the aggregator, a {type(strategy).__name__}.")
        if value is not None:
            setattr(strategy, name, value)


def refuse_private_aggregator(strategies: list[Any]) -> None:
    for strategy in strategies:
        modules = [kind.__module__ for kind in type(strategy).__mro__]
        flowers = any(name.startswith("flwr.") and ".strategy.dp" in name for name in modules)
        if flowers or getattr(getattr(strategy, "pipeline", None), "privacy", None):
            raise FedcoupleError(
                f"The filter would void the privacy of {type(strategy).__name__}: {_DP_ADVICE}"
            )


def refuse_unsafe_callers() -> None:
    """Flower tells a strategy nothing of what surrounds it, so only the call stack can."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_SECURE_AGGREGATION):
            raise FedcoupleError(
                "Under secure aggregation the server sees only the sum of the updates, so the filter "
                "cannot tell one client from another. Use one or the other."
            )
        if module.startswith("flwr.") and ".strategy.dp_" in module:
            raise FedcoupleError(f"The filter would void the privacy of Flower's wrapper: {_DP_ADVICE}")
        frame = frame.f_back
