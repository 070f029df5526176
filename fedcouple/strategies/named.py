"""The strategies that users name: each a thin choice of the pipeline's stages."""

from typing import Any, Unpack

from flwr.serverapp.strategy import Strategy

from fedcouple.defence.privacy import NoiseOn, Privacy
from fedcouple.defence.rules.krum import KrumRule
from fedcouple.defence.rules.smaller_cluster import SmallerClusterRule
from fedcouple.strategies.base import DefendedStrategy
from fedcouple.strategies.codec import to_record
from fedcouple.strategies.options import FilterOptions, Options, take_screen


class CouplingFilter(DefendedStrategy):
    """Keeps poisoned updates out, and bans their senders where it has proof. It needs no argument.

    It takes the keyword arguments of Flower's FedAvg and of `DefendedStrategy`, and these:

    aggregator: any strategy for the Message API, such as `FedAdam(...)`, `Krum(...)` or the app's own.
        It keeps its sampling, its messages and its state, and gets the replies that passed, already bounded.
    validate: a function from an ArrayRecord to the loss of each of the server's own examples, or to one
        loss. It finds harm that updates do not show, and overrules exclusions that make the model worse.
        A round calls it once for each update, again for each in doubt, and six more times; at most 54.
    trusted_clients: names, or the ids of nodes that have none. They are never judged, bounded or capped.
    bans: if false, updates are still kept out but nobody is banned.
    watch_only: accept everything as sent, and only say what would have been done.
    false_alarm_rate: the share of honest updates that may come into doubt, were the scores as calibrated.
    cap_participation: whether a client that takes part more often than chance explains is down-weighted.
    """

    def __init__(self, *, aggregator: Strategy | None = None, **options: Unpack[FilterOptions]) -> None:
        given: dict[str, Any] = dict(options)
        super().__init__(screen=take_screen(given, to_record), aggregator=aggregator, **given)


class DPFedAvg(DefendedStrategy):
    """Averages updates clipped to S = `clipping_norm`, with N(0, σ²S²) on each of them or once on their sum.

    `last_round.privacy` holds ε. Clients' training metrics are withheld, and federated evaluation is off
    unless asked for, since neither carries noise. It also takes the arguments of `DefendedStrategy`.

    noise_multiplier: σ.
    clipping_norm: S, over all of an update's floating-point arrays.
    noise_on: "update" or "aggregate".
    delta: the δ at which ε is given.
    """

    def __init__(
        self,
        noise_multiplier: float,
        clipping_norm: float,
        *,
        noise_on: NoiseOn = "update",
        delta: float = 1e-5,
        **options: Unpack[Options],
    ) -> None:
        privacy = Privacy(
            noise_multiplier=noise_multiplier, clipping_norm=clipping_norm, noise_on=noise_on, delta=delta
        )
        super().__init__(privacy=privacy, **options)


class Krum(DefendedStrategy):
    """Krum, or Multi-Krum where `num_nodes_to_select` is more than 1.

    num_malicious_nodes: how many of a round's updates may be malicious.
    num_nodes_to_select: how many of the best-placed updates are averaged.
    """

    def __init__(
        self, *, num_malicious_nodes: int = 0, num_nodes_to_select: int = 1, **options: Unpack[Options]
    ) -> None:
        rule = KrumRule(num_malicious_nodes=num_malicious_nodes, num_nodes_to_select=num_nodes_to_select)
        super().__init__(rule=rule, **options)


class SmallerCluster(DefendedStrategy):
    """The baseline that the paper studies: PCA and KMeans over a window, and the smaller cluster goes.

    source: the class whose output row is clustered; by default the row that moved most.
    window: how many rounds are clustered together.
    """

    def __init__(self, *, source: int | None = None, window: int = 5, **options: Unpack[Options]) -> None:
        super().__init__(rule=SmallerClusterRule(source=source, window=window), **options)
