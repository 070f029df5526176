"""Ways to hide any poison: from a defence that reads the output layer, or one that compares clients."""

import numpy as np

from fedcouple.client.attacks.coalition import Coalition, Trained
from fedcouple.client.attacks.vectors import Update, blend, flat, shaped, within
from fedcouple.defence.head import Head
from fedcouple.defence.layout import Arrays
from fedcouple.scenario.attacks import Options
from fedcouple.seeds import stream

MASK = 1.5  # the size of the noise that masks poison, in deviations of the honest updates


def honest_head(honest: Update, poisoned: Update, head: Head | None, bound: float) -> Update:
    """The honest output layer, and every other array's poison held to `bound` times its honest norm."""
    spared = (head.weight, head.bias) if head else ()
    return {
        name: values if name in spared else within(poisoned[name], bound * float(np.linalg.norm(values)))
        for name, values in honest.items()
    }


def blind_head(honest: Update, poisoned: Update, head: Head | None, bound: float, model: Arrays) -> Update:
    """The honest update plus the poison's difference from it, held to `bound` times the honest norm.

    In the output layer, the difference loses its biases and all that lies in the span of the class rows.
    """
    difference = {name: poisoned[name] - values for name, values in honest.items()}
    if head and head.weight in difference:
        rows, moved = (a.T if head.transposed else a for a in (model[head.weight], difference[head.weight]))
        rows = rows.astype(np.float64)
        moved = moved - moved @ np.linalg.pinv(rows) @ rows
        difference[head.weight] = moved.T if head.transposed else moved
    if head and head.bias in difference:
        difference[head.bias] = np.zeros_like(difference[head.bias])
    base = flat(honest)
    return shaped(base + within(flat(difference), bound * float(np.linalg.norm(base))), honest)


def split(poison: np.ndarray, rank: int, attackers: int, rng: np.random.Generator) -> np.ndarray:
    """One attacker's random part of the values, boosted to stand for all. Parts are at right angles."""
    return np.where(rng.integers(attackers, size=len(poison)) == rank, attackers * poison, 0)


def cancelling_noise(
    deviation: np.ndarray, rank: int, attackers: int, rng: np.random.Generator
) -> np.ndarray:
    """One attacker's row of noise whose sum over the attackers is 0."""
    noise = rng.standard_normal((attackers, len(deviation)), np.float32)
    return np.asarray((noise[rank] - noise.mean(axis=0)) * deviation)


def _with_head(coalition: Coalition, options: Options, update: Update) -> Update:
    honest = coalition.honest.update
    if options.disguise == "honest-head":
        return honest_head(honest, update, coalition.head, options.bound or 1.5)
    if options.disguise == "blind-head":
        return blind_head(honest, update, coalition.head, options.bound or 2.0, coalition.model)
    return update


def disguised(coalition: Coalition, options: Options, poisoned: Trained, strength: float) -> Trained:
    """The poison as the options hide it, at a strength from 0 to 1. What is hidden has honest buffers."""
    if options.disguise == options.decouple == "none" and strength == 1:
        return poisoned
    honest = coalition.honest
    update = blend(honest.update, _with_head(coalition, options, poisoned.update), strength)
    if options.decouple != "none":
        base, poison = flat(honest.update), flat(update) - flat(honest.update)
        rng = stream(coalition.config.seed, "decouple", coalition.round)
        seat = coalition.seated.index(coalition.index), len(coalition.seated)
        if options.decouple == "split":
            poison = split(poison, *seat, rng)
        else:
            poison = poison + cancelling_noise(MASK * coalition.honest_updates.std(axis=0), *seat, rng)
        update = _with_head(coalition, options, shaped(base + poison, update))
    return honest.sending(update)
