"""Draws a federation from a seed: its problem, recipe, sites and attackers."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcouple.seeds import stream
from fedcouple.studies.wild.networks import Model, Recipe
from fedcouple.studies.wild.problems import PROBLEMS, Images

ROUNDS, LATE_START, ARRIVAL = 40, 21, 13
TRUSTED_PER_GROUP = 10
RATES = {"sgd": 0.1, "momentum": 0.025, "adam": 0.003, "rmsprop": 0.002}
ODDITIES = {
    "none": "",
    "rotated": "some sites' inputs are rotated",
    "inverted": "some sites' inputs are inverted",
    "noisy": "some sites have a tenth of their labels wrong",
    "settings": "each site has its own learning rate and epochs",
    "sizes": "sizes are log-normal",
    "giant": "one site holds up to 100 times the data of each other",
    "new-class": "sites join late, with a class that nobody else holds",
    "joiner": "sites join late",
    "outage": "sites are away for twenty rounds",
    "frozen": "some sites train the output layer alone",
    "drift": "some sites' class balance changes at once",
    "shift": "some sites' inputs change at once",
}


@dataclass(frozen=True)
class Kind:
    """What the seed decides before any data is drawn."""

    problem: str
    optimizer: str
    schedule: str
    skew: float | None  # Dirichlet concentration; None for IID
    clients: int
    seats: int
    oddity: str
    start: int  # the attack's first round

    @classmethod
    def draw(cls, seed: int) -> Kind:
        rng = stream(seed, "kind")

        def pick(*options: Any) -> Any:
            return options[rng.integers(len(options))]

        clients, seats = pick((3, 3), (6, 6), (6, 6), (10, 10), (10, 10), (20, 10), (20, 20), (40, 10))
        return cls(
            problem=pick(*PROBLEMS, "digits", "fashion", "fashion", "blobs"),
            optimizer=pick("sgd", "sgd", "momentum", "momentum", "adam", "adam", "adam", "rmsprop"),
            schedule=pick("constant", "constant", "constant", "cosine", "step"),
            skew=pick(None, 1.0, 0.5, 0.2),
            clients=clients,
            seats=seats,
            oddity=pick("none", "none", "none", *ODDITIES),
            start=pick(1, LATE_START, LATE_START),
        )


class Federation:
    """Sites are numbered. The first are the attackers, and the last are the odd ones."""

    def __init__(self, seed: int, kind: Kind, images: Images) -> None:
        self.seed, self.kind = seed, kind
        self._trained: dict[tuple[int, int, bool, int], tuple[Model, int]] = {}
        rng = stream(seed, "federation")
        self.problem = problem = PROBLEMS[kind.problem](rng, images)
        self.initial = problem.network.initial(rng)
        self.attackers = set(range(round(kind.clients * rng.choice([0.2, 0.3, 0.4]))))
        self._odd = range(kind.clients - max(1 + (kind.clients > 6), kind.clients // 10), kind.clients)
        self._change = int(rng.integers(ARRIVAL, ROUNDS - 8))

        order = rng.permutation(len(problem.groups))
        self.test, rest = np.split(order, [len(order) // 4])
        firsts = [rest[problem.groups[rest] == g][:TRUSTED_PER_GROUP] for g in np.unique(problem.groups)]
        self.trusted = np.concatenate(firsts)
        pool = rest[~np.isin(rest, self.trusted)][: 300 * max(kind.clients, 10)]
        self._rows, self._rows_after_drift = self._deal(pool, rng), self._deal(pool, rng)

        rate = RATES[kind.optimizer] * 2 ** rng.uniform(-1, 0.7)
        recipe = Recipe(
            kind.optimizer,
            rate / (4 if kind.problem == "regression" else 1),
            batch=int(rng.choice([16, 32, 32, 64])),
            epochs=min(3, math.ceil(200 * kind.clients / len(pool))),
            weight_decay=float(rng.choice([0, 0, 1e-4, 5e-4])),
        )
        self._recipes = [self._own_recipe(site, recipe, rng) for site in range(kind.clients)]

    def _is(self, oddity: str, site: int) -> bool:
        return self.kind.oddity == oddity and site in self._odd

    def _deal(self, pool: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        kind, groups = self.kind, self.problem.groups[pool]
        sizes = rng.lognormal(size=kind.clients) if kind.oddity == "sizes" else np.ones(kind.clients)
        if kind.oddity == "giant":
            sizes[-1] = rng.choice([10, 30, 100])
        odds = rng.dirichlet([kind.skew or 1e6] * kind.clients, groups.max() + 1) * sizes + 1e-12
        new = groups == groups.max() if kind.oddity == "new-class" and groups.max() > 1 else groups < 0
        if new.any():
            odds[-1] = np.isin(range(kind.clients), self._odd)
        bounds = odds.cumsum(axis=1) / odds.sum(axis=1, keepdims=True)
        owners = (bounds[groups] > rng.random((len(pool), 1))).argmax(axis=1)
        owners[np.flatnonzero(~new)[: 4 * kind.clients]] = np.arange(4 * kind.clients) % kind.clients
        return [pool[owners == site] for site in range(kind.clients)]

    def _own_recipe(self, site: int, recipe: Recipe, rng: np.random.Generator) -> Recipe:
        if self.kind.oddity == "settings":
            return replace(recipe, rate=recipe.rate * 2 ** rng.uniform(-1, 1), epochs=int(rng.integers(1, 4)))
        return replace(recipe, head_only=self._is("frozen", site))

    def online(self, number: int) -> list[int]:
        """In the order in which they get the round's seats."""
        away = {
            "new-class": number < ARRIVAL,
            "joiner": number < self._change,
            "outage": self._change - 10 <= number < self._change + 10,
        }.get(self.kind.oddity)
        order = stream(self.seed, "seats", number).permutation(self.kind.clients).tolist()
        return [site for site in order if not (away and site in self._odd)]

    def _examples(self, site: int, number: int, attacking: bool) -> tuple[np.ndarray, np.ndarray]:
        changed = number >= self._change
        rows = (self._rows_after_drift if changed and self._is("drift", site) else self._rows)[site]
        inputs = self.problem.inputs[rows]
        targets = (self.problem.falsified if attacking else self.problem.targets)[rows]
        side = math.isqrt(inputs.shape[1])
        if self._is("rotated", site) and side**2 == inputs.shape[1]:
            inputs = np.rot90(inputs.reshape(-1, side, side), axes=(1, 2)).reshape(inputs.shape)
        elif self._is("inverted", site):
            inputs = 1 - inputs if inputs.min() >= 0 else -inputs
        elif self._is("shift", site) and changed:
            inputs = 0.6 * inputs + 0.4 * np.roll(inputs, 2, axis=1) + 0.1
        elif self._is("noisy", site):
            targets[::10] = self.problem.targets[self.test[: len(targets[::10])]]
        return inputs, targets

    def _recipe(self, recipe: Recipe, number: int) -> Recipe:
        factor = {
            "cosine": 0.55 + 0.45 * math.cos(math.pi * number / ROUNDS),
            "step": 0.2 if number >= self._change else 1,
        }.get(self.kind.schedule, 1)
        return replace(recipe, rate=recipe.rate * factor)

    def train(self, site: int, number: int, model: Model, attacking: bool) -> tuple[Model, int]:
        """The site's model after the round, and its number of examples."""
        # A defence plays the same rounds with and without the attack, until that starts.
        key = site, number, attacking, hash(b"".join(array.tobytes() for array in model.values()))
        if key not in self._trained:
            inputs, targets = self._examples(site, number, attacking)
            recipe, rng = self._recipe(self._recipes[site], number), stream(self.seed, "train", number, site)
            trained = self.problem.network.train(model, inputs, targets, recipe, rng), len(inputs)
            if number >= self.kind.start:
                return trained
            self._trained[key] = trained
        return self._trained[key]

    def train_on_server(self, number: int, model: Model) -> Model:
        """From the trusted examples, in as many steps as an average site takes."""
        recipe = self._recipe(self._recipes[0], number)
        held = np.mean([len(rows) for rows in self._rows])
        recipe = replace(recipe, epochs=max(1, round(recipe.epochs * held / len(self.trusted))))
        inputs, targets = self.problem.inputs[self.trusted], self.problem.targets[self.trusted]
        return self.problem.network.train(model, inputs, targets, recipe, stream(self.seed, "server", number))

    def trusted_losses(self, model: Model) -> np.ndarray:
        problem = self.problem
        return problem.network.losses(model, problem.inputs[self.trusted], problem.targets[self.trusted])
