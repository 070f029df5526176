"""What the attackers know and can do in a round."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import nn

from fedcouple.client.attacks.vectors import Update, flat
from fedcouple.config import Config, Training
from fedcouple.defence.head import Head, find_head
from fedcouple.defence.layout import Arrays, Layout
from fedcouple.scenario.truth import Scenario
from fedcouple.seeds import stream
from fedcouple.tasks.loading import shared_task
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.task import Examples
from fedcouple.tasks.weights import load_arrays

if TYPE_CHECKING:
    from fedcouple.client.local import LocalClient

SAMPLE = 10  # attackers whose honest updates stand for those of all clients
FEWEST = 4  # a smaller coalition makes up the number by resampling its examples


@dataclass(frozen=True)
class Trained:
    """A round's result. The server gets `arrays`, with global model + `update` in place of the parameters."""

    update: Update
    arrays: Arrays
    loss: float

    def sending(self, update: Update) -> Self:
        return replace(self, update=self.update | update)

    def applied_to(self, model: Arrays) -> dict[str, np.ndarray]:
        moved = {name: np.asarray(model[name] + v, model[name].dtype) for name, v in self.update.items()}
        return {**self.arrays, **moved}


@lru_cache(maxsize=8)
def _holdings(settings: str) -> dict[int, np.ndarray]:
    """Each attacker's rows of the training set."""
    config = Config.model_validate_json(settings)
    rows = partition(shared_task(config.data), config.data, config.federation.clients, config.seed)
    return {index: rows[index] for index in np.flatnonzero(Scenario(config).malicious).tolist()}


@lru_cache(maxsize=4)
def _results_of(situation: bytes) -> dict[Hashable, Any]:
    return {}


class Coalition:
    """One attacker's view of a round. A deployed attacker is a coalition of one.

    round: the round's number.
    model: the global model.
    seated: the indices of the attackers that attack in this round.
    memory: arrays by name, which last from round to round and through a resume. All attackers begin a round
        with the same. Where several change one entry, the lowest index wins.
    """

    def __init__(
        self,
        client: LocalClient,
        model: Arrays,
        number: int,
        training: Training,
        seated: Sequence[int],
        memory: Arrays,
    ) -> None:
        self.client, self.model, self.round, self.training = client, model, number, training
        self.config, self.seated, self._given = client.config, list(seated), memory
        self.memory = {name: values.copy() for name, values in memory.items()}

    @property
    def index(self) -> int:
        return self.client.index

    @property
    def examples(self) -> Examples:
        return self.client.examples

    @cached_property
    def _rows(self) -> dict[int, np.ndarray]:
        return {} if self.client.deployed else _holdings(self.config.model_dump_json(by_alias=True))

    @property
    def members(self) -> list[int]:
        """The indices of all attackers, seated or not."""
        return sorted({*self._rows, self.index})

    @property
    def parameters(self) -> list[str]:
        """The names of the arrays that an update holds."""
        return [name for name, _ in self.client.model.named_parameters() if name in self.model]

    @cached_property
    def head(self) -> Head | None:
        return find_head(Layout(self.model))

    def as_member(self, index: int) -> Coalition:
        """The round as an accomplice sees it, with its `examples` and its `honest` update."""
        client = self.client
        if index != self.index:
            examples = shared_task(self.config.data).train.take(self._rows[index])
            client = type(client)(self.config, client.schema, examples, index, False)
        view = Coalition(client, self.model, self.round, self.training, self.seated, self._given)
        view._results = self._results
        return view

    def shared[Shared](self, key: Hashable, compute: Callable[[], Shared]) -> Shared:
        """Computes once a round in each worker what is the same for every attacker. Do not change it."""
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    @cached_property
    def _results(self) -> dict[Hashable, Any]:
        if self.client.deployed:
            return {}
        facts = self.config, self.training, self.round, self.seated, list(self._given)
        digest = hashlib.sha256(repr(facts).encode())
        for values in (*self.model.values(), *self._given.values()):
            digest.update(values.tobytes())
        return _results_of(digest.digest())

    def train(self, examples: Examples, *, epochs: int | None = None, **hooks: Any) -> Trained:
        """Trains from the global model. `hooks` are the keywords of `LocalClient.fit`."""
        training = self.training.model_copy(update={"epochs": epochs or self.training.epochs})
        arrays, loss = self.client.fit(self.model, examples, self.round, training, **hooks)
        return Trained({name: arrays[name] - self.model[name] for name in self.parameters}, arrays, loss)

    @property
    def honest(self) -> Trained:
        """What this client would send if it were honest."""
        return self.shared(("honest", self.index), lambda: self.train(self.examples))

    @property
    def honest_updates(self) -> np.ndarray:
        """A row for each of up to ten attackers, the seated first: its honest update as one vector."""
        return self.shared("honest updates", self._honest_updates)

    def _honest_updates(self) -> np.ndarray:
        indices = sorted(self.members, key=lambda index: (index not in self.seated, index))[:SAMPLE]
        views = [self.as_member(index) for index in indices]
        updates = [view.honest.update for view in views]
        for extra in range(len(views), FEWEST):
            view = views[extra % len(views)]
            rng, count = stream(self.config.seed, "resample", self.round, extra), len(view.examples)
            updates.append(view.train(view.examples.take(rng.integers(count, size=count))).update)
        return np.stack([flat(update) for update in updates])

    def previous_model(self) -> Arrays | None:
        """The global model of the last round in which an attacker asked for this, if there was one."""
        self.memory.update({f"model/{name}": values for name, values in self.model.items()})
        seen = {name: self._given[key] for name in self.model if (key := f"model/{name}") in self._given}
        return seen or None

    def network(self, arrays: Arrays) -> nn.Module:
        """The torch model with these weights, in evaluation mode. The next use or training overwrites it."""
        load_arrays(self.client.model, arrays)
        return self.client.model.eval()

    def changed_memory(self) -> dict[str, np.ndarray]:
        return {
            name: np.asarray(values)
            for name, values in self.memory.items()
            if name not in self._given or not np.array_equal(values, self._given[name])
        }
