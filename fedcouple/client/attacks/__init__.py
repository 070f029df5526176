"""What a malicious client does to its data, its training and its update."""

from fedcouple import plugins
from fedcouple.client.attacks.backdoors import (
    Backdoor,
    ConstrainAndScale,
    DistributedBackdoor,
    LayerWise,
    ModelReplacement,
    Neurotoxin,
)
from fedcouple.client.attacks.base import Attack, LabelFlip
from fedcouple.client.attacks.coalition import Coalition, Trained
from fedcouple.client.attacks.optimised_trigger import OptimisedTrigger
from fedcouple.client.attacks.untargeted import Alie, Fang, Ipm, MinMax, MinSum, RandomUpdate, SignFlip
from fedcouple.client.attacks.vectors import Update
from fedcouple.config import Config
from fedcouple.errors import FedcoupleError
from fedcouple.scenario.attacks import Options
from fedcouple.scenario.truth import FLIP
from fedcouple.tasks.task import Schema

__all__ = ["Attack", "Backdoor", "Coalition", "LabelFlip", "Options", "Trained", "Update", "build_attack"]

BUILT_IN: dict[str, type[Attack]] = {
    FLIP: LabelFlip,
    "sign-flip": SignFlip,
    "random": RandomUpdate,
    "alie": Alie,
    "ipm": Ipm,
    "min-max": MinMax,
    "min-sum": MinSum,
    "fang": Fang,
    "backdoor": Backdoor,
    "model-replacement": ModelReplacement,
    "constrain-and-scale": ConstrainAndScale,
    "neurotoxin": Neurotoxin,
    "dba": DistributedBackdoor,
    "layer-wise": LayerWise,
    "optimised-trigger": OptimisedTrigger,
}


def build_attack(config: Config, schema: Schema) -> Attack:
    name = config.attack.name
    kind = plugins.load(name) if plugins.is_import_path(name) else BUILT_IN.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Attack)):
        raise FedcoupleError(
            f"attack.name must be {', '.join(BUILT_IN)}, or a subclass of Attack, not {name!r}"
        )
    return kind(config, schema)
