"""One client: its data, its model, and its attack if it has one."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import nn

from fedcouple.client.attacker import Attacker
from fedcouple.config import Config, Training
from fedcouple.defence.layout import Arrays
from fedcouple.seeds import stream
from fedcouple.tasks.models import build_model
from fedcouple.tasks.task import Examples, Schema
from fedcouple.tasks.training import BeforeStep, Penalty, train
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
        what_models_depend_on = config.model_dump_json(by_alias=True, include={"data", "model", "engine"})
        self.model = _workbench(what_models_depend_on, schema)
        self.attacker = Attacker(self) if malicious else None

    def train(self, arrays: Arrays, number: int, training: Training) -> tuple[dict[str, np.ndarray], float]:
        """The model after a round of training from `arrays`, and the loss."""
        if self.attacker:
            return self.attacker.train(arrays, number, training)
        return self.fit(arrays, self.examples, number, training)

    def fit(
        self,
        arrays: Arrays,
        examples: Examples,
        number: int,
        training: Training,
        *,
        frozen: Collection[str] = (),
        penalty: Penalty | None = None,
        before_step: BeforeStep | None = None,
    ) -> tuple[dict[str, np.ndarray], float]:
        """Trains `self.model` on any examples. The keywords are those of `tasks.training.train`."""
        load_arrays(self.model, arrays)
        # Noise that the server could guess, or get twice by repeating a round, would hide nothing.
        secret = self.deployed and (training.gradient_noise or training.update_noise)
        rng = stream(None if secret else self.config.seed, "train", number, self.index)
        features = self.schema.features(examples.inputs)
        loss = train(
            self.model, features, examples.labels, training, number, rng, frozen, penalty, before_step
        )
        return arrays_of(self.model), loss

    def reply(self, message: Message, training: Training) -> Message:
        arrays = {name: array.numpy() for name, array in message.content.array_records["arrays"].items()}
        number = message.content.config_records["config"]["server-round"]
        trained, loss = self.train(arrays, int(str(number)), training)
        content: dict[str, ArrayRecord | MetricRecord | ConfigRecord] = {
            "arrays": ArrayRecord({name: Array(values) for name, values in trained.items()}),
            "metrics": MetricRecord({"num-examples": len(self.examples), "train-loss": loss}),
        }
        return Message(RecordDict(content), reply_to=message)
