"""FLTrust (Cao, Fang, Liu and Gong, 2021)."""

from collections.abc import Callable

import numpy as np

from fedcouple.defence.layout import Arrays
from fedcouple.defence.options import checked
from fedcouple.defence.rules.base import Aggregate, Round, Rule, shares
from fedcouple.defence.rules.geometry import cosines, parameter_products, rescaled_step

ServerUpdate = Callable[[int, Arrays], Arrays]
"""From the round's number and the global model: the update that training on the trusted set makes."""


class FLTrustRule(Rule):
    """Trusts an update as far as it points the way of the server's own, g, and gives it g's length.

    t_k = max(0, cos(Δ_k, g)), and step = Σ t_k (‖g‖ / ‖Δ_k‖) Δ_k / Σ t_k.
    """

    makes_step = True

    @checked
    def __init__(self, *, server_update: ServerUpdate) -> None:
        self.server_update = server_update

    def aggregate(self, round_: Round) -> Aggregate:
        updates = round_.updates
        model = {name: values.reshape(updates.layout.shapes[name]) for name, values in updates.base.items()}
        own = {name: np.ravel(values) for name, values in self.server_update(round_.number, model).items()}
        with np.errstate(all="ignore"):
            products = parameter_products(updates, own)
        lengths = np.sqrt(np.diag(products))
        if not 0 < lengths[-1] < np.inf:
            return Aggregate(np.zeros(len(updates)), reason="the server's own update is zero or not finite")
        trust = shares(np.maximum(cosines(products)[-1, :-1], 0))
        coefficients = trust * lengths[-1] / np.where(trust > 0, lengths[:-1], 1)
        return Aggregate(
            coefficients,
            reason="does not point the way of the server's own update",
            step=rescaled_step(updates, coefficients),
        )
