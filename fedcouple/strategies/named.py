"""The strategies that users name: each a thin choice of the pipeline's stages."""

from typing import Unpack

from fedcouple.defence.privacy import NoiseOn, Privacy
from fedcouple.defence.rules.krum import KrumRule
from fedcouple.defence.rules.smaller_cluster import SmallerClusterRule
from fedcouple.defence.screening.screen import Screen
from fedcouple.strategies.base import DefendedStrategy, Options


class CouplingFilter(DefendedStrategy):
    """Drops poisoned updates and bans the clients that keep sending them. It needs no argument.

    aggregator: another of these strategies, such as `Krum(...)` or `DPFedAvg(...)`, whose rule and
        noise then apply to the updates that pass. Its other options are not used.
    cap_participation: whether a client that takes part more often than chance explains is down-weighted.
    """

    def __init__(
        self,
        *,
        aggregator: DefendedStrategy | None = None,
        cap_participation: bool = True,
        **options: Unpack[Options],
    ) -> None:
        if aggregator is not None and not isinstance(aggregator, DefendedStrategy):
            raise TypeError(
                f"aggregator must be a strategy from fedcouple.strategies, not {type(aggregator)}"
            )
        super().__init__(
            screen=Screen(cap_participation=cap_participation),
            rule=aggregator.pipeline.rule if aggregator else None,
            privacy=aggregator.pipeline.privacy if aggregator else None,
            **options,
        )


class DPFedAvg(DefendedStrategy):
    """Averages updates clipped to S = `clipping_norm`, with N(0, σ²S²) on each of them or once on their sum.

    `last_round.privacy` holds ε at `delta`. Clients' training metrics are withheld, and federated
    evaluation is off unless asked for, since neither carries noise.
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
    """Krum, or Multi-Krum where `num_nodes_to_select` is more than 1."""

    def __init__(
        self, *, num_malicious_nodes: int = 0, num_nodes_to_select: int = 1, **options: Unpack[Options]
    ) -> None:
        rule = KrumRule(num_malicious_nodes=num_malicious_nodes, num_nodes_to_select=num_nodes_to_select)
        super().__init__(rule=rule, **options)


class SmallerCluster(DefendedStrategy):
    """The baseline that the paper studies: PCA and KMeans over a window, and the smaller cluster goes."""

    def __init__(self, *, source: int | None = None, window: int = 5, **options: Unpack[Options]) -> None:
        super().__init__(rule=SmallerClusterRule(source=source, window=window), **options)
