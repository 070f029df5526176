"""The options that the strategies take, on either of Flower's APIs."""

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from flwr.app import MetricRecord, RecordDict

from fedcouple.defence.layout import Arrays
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.verdicts import Verdict
from fedcouple.strategies.sampling import Sampler

MetricsAggregator = Callable[[list[RecordDict], str], MetricRecord]


class FedAvgOptions(TypedDict, total=False):
    """The keyword arguments of Flower's FedAvg."""

    fraction_train: float
    fraction_evaluate: float
    min_train_nodes: int
    min_evaluate_nodes: int
    min_available_nodes: int
    weighted_by_key: str
    arrayrecord_key: str
    configrecord_key: str
    train_metrics_aggr_fn: MetricsAggregator | None
    evaluate_metrics_aggr_fn: MetricsAggregator | None


class CommonOptions(TypedDict, total=False):
    """What every strategy here adds to them. `DefendedStrategy` describes these."""

    output_layer: str | int | None
    class_names: Sequence[str] | None
    run_folder: Path | str | None
    sampler: Sampler | None
    seed: int | None
    on_verdict: Callable[[int, Verdict], object] | None
    clients_send: str | None


class ScreenOptions(TypedDict, total=False):
    """The filter's own. `CouplingFilter` describes them, and each goes to `Screen` under its name."""

    validate: Callable[[Any], Any] | None
    trusted_clients: Sequence[str | int] | set[str | int]
    bans: bool
    watch_only: bool
    false_alarm_rate: float
    cap_participation: bool


class Options(FedAvgOptions, CommonOptions, total=False):
    pass


class FilterOptions(Options, ScreenOptions, total=False):
    pass


def take(kind: type, options: MutableMapping[str, Any]) -> dict[str, Any]:
    """Removes the options of one of the kinds above, and returns them."""
    return {name: options.pop(name) for name in kind.__annotations__ if name in options}


def _validate(function: Callable[[Any], Any], form: Callable[[Arrays], Any], model: Arrays) -> Any:
    return function(form(model))


def take_screen(options: MutableMapping[str, Any], form: Callable[[Arrays], Any]) -> Screen:
    """`form` gives a model the type that it has in the app."""
    given = take(ScreenOptions, options)
    if callable(given.get("validate")):
        given["validate"] = partial(_validate, given["validate"], form)
    return Screen(**given)
