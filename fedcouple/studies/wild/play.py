"""Plays a federation against a Flower strategy, with Flower's messages but without its processes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy

from fedcouple.defence.screening.screen import Screen
from fedcouple.report.attacks import findings_of, replay
from fedcouple.server.standalone import FIRST_NODE, set_identity
from fedcouple.strategies import DefendedStrategy
from fedcouple.strategies.codec import from_record, to_record
from fedcouple.studies.wild.federation import ROUNDS, Federation
from fedcouple.studies.wild.networks import Model

Mode = Literal["clean", "attacked", "absent"]  # absent: the attackers leave instead

SCORED_ROUNDS = 3


@dataclass(frozen=True)
class Played:
    accuracy: float  # the mean recall
    recall: float  # on the examples that the attackers falsify
    kept_out: float  # the share of honest updates with under a tenth of their weight, or no seat for a ban
    down_weighted: float  # the share that got under half of it, those included
    honest_banned: int
    honest_accused: int  # by the audit
    coupled: float  # the share of rounds with the λ-Coupling flag


class _Seats:
    """All that a strategy asks of a grid to configure a round."""

    def __init__(self, sites: Iterable[int]) -> None:
        self._node_ids = [site + FIRST_NODE for site in sites]

    def get_node_ids(self) -> list[int]:
        return self._node_ids


def _cast(federation: Federation, mode: Mode, number: int) -> tuple[set[int], list[int]]:
    """The round's attackers, and the sites online in the order in which they get seats."""
    attackers = federation.attackers if mode != "clean" and number >= federation.kind.start else set()
    return attackers, [s for s in federation.online(number) if not (mode == "absent" and s in attackers)]


def _reply(
    federation: Federation, number: int, instruction: Message, attackers: set[int]
) -> tuple[Message, int]:
    site = instruction.metadata.dst_node_id - FIRST_NODE
    model = from_record(next(iter(instruction.content.array_records.values())))
    trained, count = federation.train(site, number, dict(model), attacking=site in attackers)
    content = RecordDict({"arrays": to_record(trained), "metrics": MetricRecord({"num-examples": count})})
    return Message(content, reply_to=instruction), count


def _scores(federation: Federation, models: list[Model]) -> tuple[float, float]:
    """The accuracy and recall of the last rounds."""
    scores = [federation.problem.scores(model, federation.test) for model in models[-SCORED_ROUNDS:]]
    accuracy, recall = np.mean(scores, axis=0).tolist()
    return accuracy, recall


def play(federation: Federation, defence: Strategy, mode: Mode, *, audited: bool = False) -> Played:
    """Every defence is offered the same seats, and must take all of them."""
    set_identity()
    seats, online = federation.kind.seats, list[int]()

    def sample(number: int, clients: Iterable[str], _: int) -> list[str]:
        return sorted(clients, key=lambda client: online.index(int(client) - FIRST_NODE))[:seats]

    if isinstance(defence, DefendedStrategy):
        strategy = defence
        strategy.coordinator.sampler = sample
    else:
        strategy = DefendedStrategy(aggregator=defence, sampler=sample)
    strategy.waits_for_nodes = False
    arrays: ArrayRecord = to_record(federation.initial)
    models, shares, evidence, coupled = [], [], [], 0
    for number in range(1, ROUNDS + 1):
        attackers, online = _cast(federation, mode, number)
        shares += [
            0.0 for s in online[:seats] if str(s + FIRST_NODE) in strategy.banned and s not in attackers
        ]
        instructions = list(strategy.configure_train(number, arrays, ConfigRecord(), _Seats(online)))  # type: ignore[arg-type]
        replies = {m.metadata.dst_node_id: _reply(federation, number, m, attackers) for m in instructions}
        arrays = strategy.aggregate_train(number, [reply for reply, _ in replies.values()])[0] or arrays

        total = sum(count for _, count in replies.values())
        honest = [v for v in strategy.verdicts if int(v.client) - FIRST_NODE not in attackers]
        shares += [v.weight * total / replies[int(v.client)][1] for v in honest]
        if (result := strategy.last_round) and result.evidence and result.coupling:
            evidence.append((number, result.evidence))
            coupled += result.coupling.coupled
        models.append(dict(from_record(arrays)))

    guilty = {str(site + FIRST_NODE) for site in federation.attackers if mode == "attacked"}
    findings = findings_of(replay(evidence, Screen(bans=False))) if audited else []
    return Played(
        *_scores(federation, models),
        kept_out=float(np.mean(np.array(shares) < 0.1)),
        down_weighted=float(np.mean(np.array(shares) < 0.5)),
        honest_banned=len(strategy.banned.keys() - guilty),
        honest_accused=len({client for finding in findings for client in finding.clients} - guilty),
        coupled=coupled / ROUNDS,
    )


def play_plainly(federation: Federation, mode: Mode) -> tuple[float, float]:
    """The accuracy and recall of federated averaging with no bound of any kind: the reference."""
    model: Model = federation.initial
    models = []
    for number in range(1, ROUNDS + 1):
        attackers, online = _cast(federation, mode, number)
        trained = [
            federation.train(s, number, model, s in attackers) for s in online[: federation.kind.seats]
        ]
        total = sum(count for _, count in trained)
        model = {
            name: np.sum([count / total * own[name] for own, count in trained], axis=0) for name in model
        }
        models.append(model)
    return _scores(federation, models)
