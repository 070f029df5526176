"""One client: its data, its model, and its attack if it has one."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from torch import nn

from fedcouple import plugins
from fedcouple.client.attacker import Attacker
from fedcouple.config import Config, Training
from fedcouple.defence.layout import Arrays
from fedcouple.errors import FedcoupleError
from fedcouple.seeds import stream
from fedcouple.strategies.codec import from_record, to_record
from fedcouple.tasks.losses import loss_of
from fedcouple.tasks.models import seeded_model
from fedcouple.tasks.sites import Site
from fedcouple.tasks.task import Examples, Schema
from fedcouple.tasks.training import BeforeStep, Penalty, train
from fedcouple.tasks.tuning import pick_device, tuned
from fedcouple.tasks.weights import arrays_of, checksums_differ, load_arrays, local_checksum, masters_of

Fitted = tuple[dict[str, np.ndarray], float]  # the trained arrays, and the mean loss


@dataclass(frozen=True, eq=False)
class Work:
    """What goes into a round of training."""

    features: np.ndarray
    targets: np.ndarray
    training: Training  # with the site's own settings
    rng: np.random.Generator


@lru_cache(maxsize=4)
def _workbench(settings: str, schema: Schema) -> nn.Module:
    """A model for the clients of this process to take turns on."""
    config = Config.model_validate_json(settings)
    return tuned(seeded_model(config, schema), schema.shape, pick_device(config.engine.device))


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
        self.config, self.schema, self.index = config, schema, index
        self.site, self.loss = Site(config, index), loss_of(config.model, schema)
        self.examples = self.site.examples(schema, examples)
        what_models_depend_on = config.model_dump_json(by_alias=True, include={"data", "model", "engine"})
        self.model = _workbench(what_models_depend_on, schema)
        self.attacker = Attacker(self) if malicious else None

    def train(self, arrays: Arrays, number: int, training: Training) -> Fitted:
        """The model after a round of training from `arrays`, and the loss."""
        if self.attacker:
            return self.attacker.train(arrays, number, training)
        return self.fit(arrays, self.examples, number, training)

    def work(self, examples: Examples, number: int, training: Training) -> Work:
        if self.deployed and plugins.is_import_path(training.optimizer):
            training = training.model_copy(update={"optimizer": self._own_copy(training.optimizer)})
        # Noise that the server could guess, or get twice by repeating a round, would hide nothing.
        secret = self.deployed and (training.gradient_noise or training.update_noise)
        rng = stream(None if secret else self.config.seed, "train", number, self.index)
        features, targets = self.schema.features(examples.inputs), self.schema.targets(examples.labels)
        return Work(features, targets, self.site.training(training), rng)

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
    ) -> Fitted:
        """Trains `self.model` on any examples. The keywords are those of `tasks.training.train`."""
        load_arrays(self.model, arrays)
        work, masters = self.work(examples, number, training), masters_of(self.model, arrays)
        given = work.features, work.targets, work.training, number, work.rng
        loss = train(self.model, *given, frozen, penalty, before_step, loss=self.loss, masters=masters)
        return arrays_of(self.model, masters), loss

    def reply(self, message: Message, training: Training) -> Message:
        instruction = cast(ConfigRecord, message.content["config"])
        if "frozen" in instruction:
            self._check_frozen(json.loads(str(instruction["frozen"])))
        arrays = from_record(cast(ArrayRecord, message.content["arrays"]))
        if self.attacker:
            self.attacker.brief(message.content)
        trained, loss = self.train(arrays, int(str(instruction["server-round"])), training)
        content: dict[str, ArrayRecord | MetricRecord | ConfigRecord] = {
            "arrays": to_record(trained),
            "metrics": MetricRecord({"num-examples": len(self.examples), "train-loss": loss}),
        }
        reply = RecordDict(content)
        if self.attacker:
            self.attacker.debrief(reply)
        return Message(reply, reply_to=message)

    def _own_copy(self, optimizer: str) -> str:
        """A site never imports what the server names."""
        own, wanted = self.config.training.optimizer, optimizer.rpartition(":")[2]
        if not own.endswith(f":{wanted}"):
            raise FedcoupleError(
                f"The server asks for the optimiser {wanted!r}. A client runs only the code that its own "
                "settings name, so set training.optimizer to this site's copy of it."
            )
        return own

    @cached_property
    def _frozen_checksum(self) -> tuple[float, float]:
        return local_checksum(self.model)

    def _check_frozen(self, checksum: list[float]) -> None:
        """Updates that were trained on another base would spoil the model, and look like an attack."""
        if checksums_differ(checksum, self._frozen_checksum):
            raise FedcoupleError(
                "This site's frozen parameters differ from the server's. Load the same pretrained weights "
                "on both, or set model.send-frozen = true on both."
            )
