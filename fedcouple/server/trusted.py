"""The server's trusted examples, with a model's losses on them and the update that FLTrust trains on them.

Checking the settings builds these too, so torch is loaded only when the first update is asked for.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedcouple.config import Config
from fedcouple.defence.layout import Arrays
from fedcouple.defence.options import Count, checked
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.seeds import stream
from fedcouple.tasks.loading import load_site
from fedcouple.tasks.task import Examples, Task

if TYPE_CHECKING:
    from torch import nn

SET_OPTIONS = ("trusted_examples", "trusted_path")
OPTIONS = (*SET_OPTIONS, "trusted_steps")


def trusted_set(config: Config, task: Task, count: int | None, path: str | None) -> Examples:
    """`count` examples, or all, from `path` or else from the training set. None of them is a test example."""
    tested = {row.tobytes() for row in np.asarray(task.test.inputs)}
    pool = task.train
    if path:
        try:
            pool = load_site(config.data.model_copy(update={"path": path, "test_path": None}), task.schema)
        except FedcoupleError as error:
            raise SettingsError([f"strategy.trusted-path: {error}"]) from error
        if overlap := sum(row.tobytes() in tested for row in np.asarray(pool.inputs)):
            problem = f"{overlap:,} of its {len(pool):,} examples are in the test set"
            raise SettingsError([f"strategy.trusted-path: {problem}"])
    wanted, rows = count or max(len(pool), 1), []
    for row in stream(config.seed, "trusted set").permutation(len(pool)):
        # A training set can hold copies of test examples.
        if pool.inputs[row].tobytes() not in tested:
            rows.append(row)
            if len(rows) == wanted:
                return pool.take(np.sort(rows))
    raise SettingsError(
        [f"strategy.trusted-examples: {wanted:,} are wanted, but only {len(rows):,} lie outside the test set"]
    )


class _OnTrustedSet:
    def __init__(self, config: Config, task: Task | None, count: int | None, path: str | None) -> None:
        """Without a task it only checks the options."""
        self.config = config
        if task:
            self.schema, self.examples = task.schema, trusted_set(config, task, count, path)

    @cached_property
    def _network(self) -> nn.Module:
        from fedcouple.server.evaluation import initial_model

        return initial_model(self.config, self.schema)


class TrustedLosses(_OnTrustedSet):
    """The filter's `validate`."""

    @checked
    def __init__(
        self,
        config: Config,
        task: Task | None,
        /,
        *,
        trusted_examples: Count | None = None,
        trusted_path: str | None = None,
    ) -> None:
        super().__init__(config, task, trusted_examples, trusted_path)

    def __call__(self, model: Arrays) -> np.ndarray:
        from fedcouple.server.evaluation import losses_of
        from fedcouple.tasks.losses import loss_of

        loss = loss_of(self.config.model, self.schema)
        return losses_of(self._network, model, self.schema, self.examples, loss)


class TrustedTrainer(_OnTrustedSet):
    """The server's own update. As published, it takes as many steps as a client does, in whole passes."""

    @checked
    def __init__(
        self,
        config: Config,
        task: Task | None,
        /,
        *,
        trusted_examples: Count | None = None,
        trusted_path: str | None = None,
        trusted_steps: Count | None = None,
    ) -> None:
        if not trusted_examples and not trusted_path:
            advice = "set it (the published size is 100) or strategy.trusted-path"
            raise SettingsError([f"strategy.trusted-examples: fltrust needs a trusted set; {advice}"])
        super().__init__(config, task, trusted_examples, trusted_path)
        if task:
            held = config.data.examples_per_client or len(task.train) / config.federation.clients
            training = config.training
            self.steps = trusted_steps or training.epochs * math.ceil(held / training.batch_size)

    def __call__(self, number: int, model: Arrays) -> dict[str, np.ndarray]:
        from fedcouple.tasks.losses import loss_of
        from fedcouple.tasks.models import seeding
        from fedcouple.tasks.training import train
        from fedcouple.tasks.weights import arrays_of, load_arrays, masters_of

        rng, count = stream(self.config.seed, "trusted training", number), len(self.examples)
        size = self.config.training.batch_size
        epochs = max(1, round(self.steps / math.ceil(count / size)))
        training = self.config.training.model_copy(update={"epochs": epochs})
        drawn = self.examples.take(rng.permutation(count)[: self.steps * size])
        load_arrays(self._network, model)
        given = self.schema.features(drawn.inputs), self.schema.targets(drawn.labels)
        loss, masters = loss_of(self.config.model, self.schema), masters_of(self._network, model)
        with seeding:  # dropout draws from the generator that a sweep's jobs share
            train(self._network, *given, training, number, rng, loss=loss, masters=masters)
        trained = arrays_of(self._network, masters)
        return {name: trained[name] - values for name, values in model.items() if values.dtype.kind == "f"}
