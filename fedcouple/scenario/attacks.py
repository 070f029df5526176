"""The attacks' names, goals and options: what the server must know of them to check and score a run."""

import contextlib
from typing import Annotated, ClassVar, Literal

from pydantic import Field, ValidationError

from fedcouple import plugins
from fedcouple.config import AttackSettings, Count, NonNegative, Positive, Section
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.scenario.truth import FLIP
from fedcouple.settings import describe_error

Goal = Literal["flip", "backdoor", "untargeted"]
Decoupling = Literal["none", "split", "noise"]
Part = Annotated[float, Field(gt=0, le=1)]


class Options(Section):
    """The further keys of [attack] that every attack takes. A subclass adds an attack's own."""

    goal: ClassVar[Goal] = "untargeted"  # says which harm a run measures

    epochs: Count | None = None  # of training on poison; by default what the server asks for
    disguise: Literal["none", "honest-head", "blind-head"] = "none"
    bound: Positive | None = None  # the disguise's limit, in honest norms
    ramp: Count = 1  # the rounds over which the poison grows to full strength
    decouple: Decoupling = "none"  # how the attackers keep their updates from looking alike
    evade: bool = False  # whether they try their poison on a copy of the filter first
    caution: Annotated[float, Field(gt=0, lt=1)] = 0.03  # that copy's false-alarm rate


class FlipOptions(Options):
    goal = "flip"


class BackdoorOptions(Options):
    goal: ClassVar[Goal] = "backdoor"


class AlieOptions(Options):
    z: float | Literal["paper"] = 1.5


class IpmOptions(Options):
    epsilon: Positive = 2.0


class MinMaxOptions(Options):
    direction: Literal["mean", "sign", "deviation"] = "mean"


class FangOptions(Options):
    against: Literal["trimmed-mean", "krum"] = "trimmed-mean"


class ConstrainOptions(BackdoorOptions):
    task_weight: Part = 0.7


class NeurotoxinOptions(BackdoorOptions):
    trained: Part = 0.95


class DbaOptions(BackdoorOptions):
    pieces: Count = 4


class LayerWiseOptions(BackdoorOptions):
    threshold: Part = 0.8


class TriggerOptions(BackdoorOptions):
    steps: Count = 20
    step_size: Part = 0.05
    hardening: NonNegative = 0.01


ATTACKS: dict[str, type[Options]] = {
    FLIP: FlipOptions,
    "sign-flip": Options,
    "random": Options,
    "alie": AlieOptions,
    "ipm": IpmOptions,
    "min-max": MinMaxOptions,
    "min-sum": MinMaxOptions,
    "fang": FangOptions,
    "backdoor": BackdoorOptions,
    "model-replacement": BackdoorOptions,
    "constrain-and-scale": ConstrainOptions,
    "neurotoxin": NeurotoxinOptions,
    "dba": DbaOptions,
    "layer-wise": LayerWiseOptions,
    "optimised-trigger": TriggerOptions,
}


def _declared(attack: AttackSettings) -> type[Options]:
    if plugins.is_import_path(attack.name):
        with contextlib.suppress(FedcoupleError):  # whoever needs the attack itself says why it does not load
            return getattr(plugins.load(attack.name), "options_type", Options)
    return ATTACKS.get(attack.name, Options)


def goal_of(attack: AttackSettings) -> Goal:
    return _declared(attack).goal


def only_relabels(attack: AttackSettings) -> bool:
    """Whether an attacker that holds nothing to flip sends an honest update."""
    if attack.name != FLIP or attack.scale != 1 or attack.freeze_output:
        return False
    options = options_of(attack)
    return (
        not (options.epochs or options.evade)
        and options.disguise != "honest-head"
        and options.decouple == "none"
    )


def options_of(attack: AttackSettings) -> Options:
    """Raises a SettingsError with all that is wrong in them."""
    declared = _declared(attack)
    try:
        return declared.model_validate(attack.model_extra or {})
    except ValidationError as error:
        known = ", ".join(str(field.alias) for field in declared.model_fields.values())
        problems: dict[int | str, str] = {}
        for detail in error.errors():  # a union has one for each of its types
            problem = describe_error(detail, "attack")
            if detail["type"] == "extra_forbidden":
                problem += f" (this attack's options: {known})"
            problems.setdefault(detail["loc"][0], problem)
        raise SettingsError(problems.values()) from None
