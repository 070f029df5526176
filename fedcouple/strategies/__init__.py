"""Flower strategies that check each round's updates for λ-Coupling before they aggregate."""

from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.strategies.base import DefendedStrategy
from fedcouple.strategies.named import CouplingFilter, DPFedAvg, Krum, SmallerCluster

__all__ = [
    "CouplingFilter",
    "DPFedAvg",
    "DefendedStrategy",
    "Krum",
    "Outcome",
    "RoundResult",
    "SmallerCluster",
    "Verdict",
]
