"""One client: its data, its model, and its attack if it has one."""

from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import nn

from fedcouple.client.attacks import build_attack
from fedcouple.config import Config, Training
from fedcouple.defence.head import find_head
from fedcouple.defence.layout import Arrays, Layout
from fedcouple.scenario.truth import attacks_in
from fedcouple.seeds import stream
from fedcouple.tasks.models import build_model
from fedcouple.tasks.task import Examples, Schema
from fedcouple.tasks.training import train
from fedcouple.tasks.tuning import pick_device, tuned
from fedcouple.tasks.weights import arrays_of, load_arrays


@lru_cache(maxsize=4)
def _workbench(settings: str, schema: Schema) -> nn.Module:
    """A model for the clients of this process to take turns on."""
    config = Config.model_validate_json(settings)
    return tuned(build_model(config, schema), schema.shape, pick_device(config.engine.device))


class LocalClient:
    def __init__(
        self,
        config: Config,
        schema: Schema,
        examples: Examples,
        index: int,
        malicious: bool,
        *,
        deployed: bool = False,
    ) -> None:
        self.deployed = deployed
        self.config, self.schema, self.examples, self.index = config, schema, examples, index
        self.attack = build_attack(config, schema) if malicious else None
        what_models_depend_on = config.model_dump_json(by_alias=True, include={"data", "model", "engine"})
        self.model = _workbench(what_models_depend_on, schema)

    def train(self, arrays: Arrays, number: int, training: Training) -> tuple[dict[str, np.ndarray], float]:
        """The model after a round of training from `arrays`, and the loss."""
        seed, settings = self.config.seed, self.config.attack
        attack = self.attack if self.attack and attacks_in(settings, seed, self.index, number) else None
        examples, frozen = self.examples, []
        if attack:
            # The same stream in every round, so that an attacker keeps to the examples it chose.
            examples = attack.poison_data(examples, stream(seed, "poison data", self.index))
            if settings.freeze_output and (head := find_head(Layout(arrays))):
                frozen = [name for name in (head.weight, head.bias) if name]
        load_arrays(self.model, arrays)
        # Noise that the server could guess, or get twice by repeating a round, would hide nothing.
        secret = self.deployed and (training.gradient_noise or training.update_noise)
        rng = stream(None if secret else seed, "train", number, self.index)
        loss = train(
            self.model, self.schema.features(examples.inputs), examples.labels, training, number, rng, frozen
        )
        trained = arrays_of(self.model)
        if attack:
            update = {name: trained[name] - arrays[name] for name, _ in self.model.named_parameters()}
            poisoned = attack.poison_update(dict(update), stream(seed, "poison update", number, self.index))
            for name, values in poisoned.items():
                trained[name] = np.asarray(arrays[name] + settings.scale * values, arrays[name].dtype)
        return trained, loss

    def reply(self, message: Message, training: Training) -> Message:
        arrays = {name: array.numpy() for name, array in message.content.array_records["arrays"].items()}
        number = message.content.config_records["config"]["server-round"]
        trained, loss = self.train(arrays, int(str(number)), training)
        content: dict[str, ArrayRecord | MetricRecord | ConfigRecord] = {
            "arrays": ArrayRecord({name: Array(values) for name, values in trained.items()}),
            "metrics": MetricRecord({"num-examples": len(self.examples), "train-loss": loss}),
        }
        return Message(RecordDict(content), reply_to=message)
