"""Builds the strategy that the settings name. It is given nothing of the scenario."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from pydantic import ValidationError

from fedcouple import plugins
from fedcouple.config import Config, Strategy
from fedcouple.defence.privacy import Privacy
from fedcouple.defence.rules.alignins import AlignInsRule
from fedcouple.defence.rules.base import Mean, Rule
from fedcouple.defence.rules.bulyan import BulyanRule
from fedcouple.defence.rules.dnc import DnCRule
from fedcouple.defence.rules.flame import FlameRule
from fedcouple.defence.rules.fltrust import FLTrustRule
from fedcouple.defence.rules.foolsgold import FoolsGoldRule
from fedcouple.defence.rules.krum import KrumRule
from fedcouple.defence.rules.lfighter import LFighterRule
from fedcouple.defence.rules.median import MedianRule, TrimmedMeanRule
from fedcouple.defence.rules.nnm import NNMRule
from fedcouple.defence.rules.rfa import RFARule
from fedcouple.defence.rules.signguard import SignGuardRule
from fedcouple.defence.rules.smaller_cluster import SmallerClusterRule
from fedcouple.defence.screening.screen import Screen
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.server import trusted
from fedcouple.settings import describe_error
from fedcouple.strategies.base import DefendedStrategy
from fedcouple.strategies.options import Options, ScreenOptions
from fedcouple.tasks.task import Task

FILTER, PRIVATE, TRUSTING = "coupling-filter", "dp-fedavg", "fltrust"
RULES: dict[str, Callable[..., Rule]] = {
    "fedavg": Mean,
    PRIVATE: Mean,
    "krum": KrumRule,
    "smaller-cluster": SmallerClusterRule,
    "median": MedianRule,
    "trimmed-mean": TrimmedMeanRule,
    "bulyan": BulyanRule,
    "foolsgold": FoolsGoldRule,
    TRUSTING: FLTrustRule,
    "flame": FlameRule,
    "lfighter": LFighterRule,
    "dnc": DnCRule,
    "signguard": SignGuardRule,
    "rfa": RFARule,
    "nnm": NNMRule,
    "alignins": AlignInsRule,
}
_PRIVACY_OPTIONS = ("noise_multiplier", "clipping_norm", "noise_on", "delta")
_REQUIRED_FOR_PRIVACY = {
    "noise_multiplier": "σ, the noise's deviation as a multiple of clipping-norm; more gives a lower ε. "
    "Or give strategy.target-epsilon",
    "clipping_norm": "S, the largest norm of an update; choose one near that of your clients' updates",
}


def is_private(strategy: Strategy) -> bool:
    """Whether the settings ask for clipping and noise."""
    rule = strategy.options.get("aggregator") if strategy.name == FILTER else strategy.name
    has_options = any(key in strategy.options for key in _PRIVACY_OPTIONS)
    return not plugins.is_import_path(strategy.name) and (rule == PRIVATE or has_options)


def build_strategy(config: Config, task: Task | None, **options: Unpack[Options]) -> DefendedStrategy:
    """Raises a SettingsError with all that is wrong in [strategy]. With no task, it only checks."""
    name, given, problems = config.strategy.name, config.strategy.options, list[str]()

    def take(*keys: str) -> dict[str, Any]:
        return {key: given.pop(key) for key in keys if key in given}

    def build[Stage](kind: Callable[..., Stage], arguments: dict[str, Any]) -> Stage | None:
        try:
            return kind(**arguments)
        except ValidationError as error:
            problems.extend(describe_error(detail, "strategy") for detail in error.errors())
        except SettingsError as error:
            problems.extend(error.problems)
        except (FedcoupleError, TypeError, ValueError) as error:
            problems.append(f"strategy: {error}")
        return None

    options["class_names"] = task.schema.classes if task else None
    options["output_layer"] = str(given.pop("output_layer")) if "output_layer" in given else None
    if plugins.is_import_path(name):
        own = build(
            lambda **arguments: DefendedStrategy(aggregator=plugins.load(name)(**arguments), **options), given
        )
        if own is None:
            raise SettingsError(problems)
        return own

    rule_name = str(given.pop("aggregator", "fedavg")) if name == FILTER else name
    screen = None
    if name == FILTER:
        screening = take(*(key for key in ScreenOptions.__annotations__ if key != "validate"))
        # In front of FLTrust, the trusted examples are that rule's.
        if rule_name != TRUSTING and (examples := take(*trusted.SET_OPTIONS)):
            screening["validate"] = build(partial(trusted.TrustedLosses, config, task), examples)
        screen = build(Screen, screening)
    if rule_name not in RULES:
        key, known = (
            ("aggregator", [*RULES]) if name == FILTER else ("name", [FILTER, *RULES, "an import path"])
        )
        raise SettingsError([*problems, f"strategy.{key}: {rule_name!r} is not one of {', '.join(known)}"])
    noise = take(*_PRIVACY_OPTIONS)
    privacy = None
    if is_private(config.strategy):
        missing = {key: meaning for key, meaning in _REQUIRED_FOR_PRIVACY.items() if key not in noise}
        problems.extend(
            f"strategy.{key.replace('_', '-')}: differential privacy needs it. It is {meaning}"
            for key, meaning in missing.items()
        )
        privacy = build(Privacy, dict.fromkeys(missing, 1.0) | noise)  # so that the rest is checked too
    if isinstance(given.get("source"), int | str):
        given["source"] = build(task.schema.class_index, {"ref": given["source"]}) if task else None
    if rule_name == TRUSTING:
        trainer = build(partial(trusted.TrustedTrainer, config, task), take(*trusted.OPTIONS))
        # Where that failed, any callable lets the remaining options be checked.
        given["server_update"] = trainer or trusted.TrustedTrainer
    rule = build(RULES[rule_name], given)
    if rule:
        build(rule.check_seats, {"seats": config.federation.per_round})
    if problems:
        raise SettingsError(problems)
    return DefendedStrategy(rule=rule, screen=screen, privacy=privacy, **options)
