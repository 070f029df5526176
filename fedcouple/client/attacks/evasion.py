"""Attackers who hold a copy of the filter, and send the most harmful poison that their copy accepts.

They have its code and its defaults. They lack the server's secret, its examples, its verdicts and the honest
clients' updates, so they feed their copy their own updates and those of stand-ins made from their own data.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np
from safetensors.numpy import load

from fedcouple.client.attacks.coalition import Coalition, Trained
from fedcouple.client.attacks.disguises import disguised
from fedcouple.client.attacks.vectors import flat
from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.pipeline import Pipeline
from fedcouple.defence.rules.base import Mean
from fedcouple.defence.screening.residuals import MOST_LAG
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.updates import Updates
from fedcouple.runs.storage import pack, tree_of
from fedcouple.scenario.attacks import Decoupling, Options
from fedcouple.seeds import stream
from fedcouple.tasks.task import Examples

COPY = "filter"  # its key in the attackers' memory
STRENGTHS = 1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05
STAND_INS, POOLED = 20, 20  # the honest clients that they imagine, and the attackers whose data those get
REHEARSALS = MOST_LAG + 6  # imagined clean rounds, on which the copy calibrates


def stand_in(pool: Examples, like: Examples, rng: np.random.Generator) -> Examples:
    """An imagined client: as large and as skewed as a known one, but toward other classes."""
    odds = np.ones(len(pool))
    if pool.labels.ndim == 1 and pool.labels.dtype.kind == "i":
        held = np.bincount(pool.labels)
        wanted = rng.permutation(np.bincount(like.labels, minlength=len(held))) + 1e-9
        odds = wanted[pool.labels] / held[pool.labels]
    return pool.take(rng.choice(len(pool), len(like), p=odds / odds.sum()))


@dataclass(frozen=True)
class Reply:
    model: Arrays
    examples: int


class FilterCopy:
    def __init__(self, coalition: Coalition, options: Options) -> None:
        config, self.rounds = coalition.config, max(coalition.round - 1 - REHEARSALS, 0)
        self.layout, self.population = Layout(coalition.model), config.federation.clients
        # No choice of poison escapes the cap on participation, so the copy leaves it out.
        screen = Screen(false_alarm_rate=options.caution, bans=False, cap_participation=False)
        guess = int(stream(config.seed, "guessed secret").integers(2**63))
        self.pipeline = Pipeline(Mean(), screen=screen, seed=guess)
        self.pipeline.fit(self.layout)

    def judge(self, model: Arrays, replies: Mapping[str, Reply]) -> dict[str, float]:
        """Plays a round, and gives the factor on each client's weight."""
        base, *models = (
            {name: np.ravel(arrays[name]) for name in model}
            for arrays in (model, *(reply.model for reply in replies.values()))
        )
        self.rounds += 1
        updates = Updates(self.layout, base, list(replies), models)
        claims = [reply.examples for reply in replies.values()]
        _, result = self.pipeline.run(
            self.rounds, updates, claims, seats=len(replies), population=self.population
        )
        return {v.client: 0 if v.outcome.kept_out else v.factor for v in result.verdicts}

    def packed(self) -> np.ndarray:
        return np.frombuffer(pack([self.rounds, self.pipeline.state()]), np.uint8)

    def restore(self, packed: np.ndarray) -> None:
        self.rounds, state = tree_of(load(packed.tobytes()))
        self.pipeline.restore(state)


class Evasion:
    """One round's search. It comes out the same whichever attacker runs it."""

    def __init__(self, views: Mapping[int, Coalition], options: Options) -> None:
        """`views` are those of the seated attackers."""
        self.views, self.options = views, options
        self.first = first = views[min(views)]
        self.seed, self.seats = first.config.seed, first.config.federation.per_round
        self.known = {f"attacker-{i}": first.as_member(i).examples for i in first.members[:POOLED]}
        held = list(self.known.values())
        pool = Examples(np.concatenate([e.inputs for e in held]), np.concatenate([e.labels for e in held]))
        self.imagined = {
            f"stand-in-{at}": stand_in(pool, held[at % len(held)], stream(self.seed, "stand-in", at))
            for at in range(max(STAND_INS, self.seats))
        }

    def choose(self, poisoned: Mapping[int, Trained], limit: float) -> tuple[dict[int, Trained], np.ndarray]:
        """What each attacker sends, at a strength of up to `limit`, and the copy after that round."""
        model, filter_ = self.first.model, FilterCopy(self.first, self.options)
        filter_.restore(self.first.memory[COPY] if COPY in self.first.memory else self._calibrated())
        rng = stream(self.seed, "imagined seats", self.first.round)
        peers = self._replies(self.imagined, max(self.seats - len(self.views), 0), model, rng)

        def trial(sent: Mapping[int, Trained]) -> tuple[np.ndarray, FilterCopy]:
            ours = {
                f"attacker-{i}": Reply(t.applied_to(model), len(self.views[i].examples))
                for i, t in sent.items()
            }
            after = copy.deepcopy(filter_)
            factors = after.judge(model, ours | peers)
            return np.array([factors[name] for name in ours]), after

        best = honest = {index: view.honest for index, view in self.views.items()}
        (usual, kept), aim, most = trial(honest), _excess(poisoned, honest), 0.0
        for decouple in get_args(Decoupling):
            for sent in self._blends(poisoned, decouple, limit):
                if (harm := float(_excess(sent, honest) @ aim)) <= most:
                    break
                factors, after = trial(sent)
                if factors.any() and (factors >= usual).all():
                    best, kept, most = sent, after, harm
                    break
        return best, kept.packed()

    def _blends(
        self, poisoned: Mapping[int, Trained], decouple: str, limit: float
    ) -> Iterator[dict[int, Trained]]:
        options = self.options.model_copy(update={"decouple": decouple})
        for strength in STRENGTHS:
            yield {
                i: disguised(view, options, poisoned[i], strength * limit) for i, view in self.views.items()
            }

    def _replies(
        self, clients: Mapping[str, Examples], count: int, model: Arrays, rng: np.random.Generator
    ) -> dict[str, Reply]:
        replies = {}
        for name in rng.permutation(list(clients))[:count].tolist():
            shuffled = clients[name].take(rng.permutation(len(clients[name])))
            trained, _ = self.first.client.fit(model, shuffled, self.first.round, self.first.training)
            replies[name] = Reply(trained, len(shuffled))
        return replies

    def _calibrated(self) -> np.ndarray:
        """Clean rounds played on from the global model, then moved back so that they end at it."""
        filter_, rng = FilterCopy(self.first, self.options), stream(self.seed, "rehearsal")
        names, model, rounds = filter_.layout.spans, dict(self.first.model), []
        for _ in range(REHEARSALS):
            replies = self._replies(self.known | self.imagined, self.seats, model, rng)
            rounds.append((model, replies))
            weights = np.array([reply.examples for reply in replies.values()], np.float32)
            model = model | {
                name: np.average([reply.model[name] for reply in replies.values()], 0, weights)
                for name in names
            }
        back = {name: self.first.model[name] - model[name] for name in names}

        def moved(arrays: Arrays) -> Arrays:
            return {**arrays, **{name: arrays[name] + back[name] for name in names}}

        for start, replies in rounds:
            filter_.judge(moved(start), {c: Reply(moved(r.model), r.examples) for c, r in replies.items()})
        return filter_.packed()


def _excess(sent: Mapping[int, Trained], honest: Mapping[int, Trained]) -> np.ndarray:
    """What the attackers' updates add up to beyond their honest ones."""
    return np.asarray(sum(flat(sent[index].update) - flat(honest[index].update) for index in sent))
