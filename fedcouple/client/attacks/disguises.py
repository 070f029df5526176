"""Ways to hide any poison from a defence that reads the output layer."""

import numpy as np

from fedcouple.client.attacks.vectors import Update, flat, shaped, within
from fedcouple.defence.head import Head
from fedcouple.defence.layout import Arrays


def honest_head(honest: Update, poisoned: Update, head: Head | None, bound: float = 1.5) -> Update:
    """The honest output layer, and every other array's poison held to `bound` times its honest norm."""
    spared = (head.weight, head.bias) if head else ()
    return {
        name: values if name in spared else within(poisoned[name], bound * float(np.linalg.norm(values)))
        for name, values in honest.items()
    }


def blind_head(
    honest: Update, poisoned: Update, head: Head | None, model: Arrays, bound: float = 2.0
) -> Update:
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
