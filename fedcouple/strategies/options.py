"""The options that the strategies take, on either of Flower's APIs."""

from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from flwr.app import MetricRecord, RecordDict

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

    cap_participation: bool


class Options(FedAvgOptions, CommonOptions, total=False):
    pass


class FilterOptions(Options, ScreenOptions, total=False):
    pass


def take(kind: type, options: MutableMapping[str, Any]) -> dict[str, Any]:
    """Removes the options of one of the kinds above, and returns them."""
    return {name: options.pop(name) for name in kind.__annotations__ if name in options}


def take_screen(options: MutableMapping[str, Any]) -> Screen:
    return Screen(**take(ScreenOptions, options))
