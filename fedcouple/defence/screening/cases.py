"""What has built up against each client, in a bounded amount of memory."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

CASES_PER_CLIENT = 4
RECENT_ROUNDS = 15

Charge = tuple[int, int] | str  # a flip's source and target, or a kind of anomaly


@dataclass
class Case:
    """One client and one charge. Both sums are CUSUMs: they rise with evidence and drain without it."""

    suspicion: float = 0.0  # leads to drops, once several clients make the same flip
    guilt: float = 0.0  # leads to a ban
    strikes: int = 0
    last_alarm: int | None = None  # the round


class Cases:
    def __init__(self) -> None:
        self._cases: dict[str, dict[Charge, Case]] = {}

    def of(self, client: str) -> dict[Charge, Case]:
        return self._cases.get(client, {})

    def open(self, client: str, charge: Charge) -> Case:
        return self._cases.setdefault(client, {}).setdefault(charge, Case())

    def tidy(self, client: str) -> None:
        live = [(charge, case) for charge, case in self.of(client).items() if case.suspicion or case.guilt]
        live.sort(key=lambda item: (-item[1].guilt, -item[1].suspicion))
        self.close(client)
        if live:
            self._cases[client] = dict(live[:CASES_PER_CLIENT])

    def close(self, client: str) -> None:
        self._cases.pop(client, None)

    def accused(self, number: int) -> Counter[Charge]:
        """For each charge, how many clients have raised the alarm for it lately."""
        return Counter(
            charge
            for cases in self._cases.values()
            for charge, case in cases.items()
            if case.last_alarm is not None and number - case.last_alarm < RECENT_ROUNDS
        )

    def state(self) -> list[Any]:
        return [
            [client, charge, asdict(case)]
            for client in self._cases
            for charge, case in self.of(client).items()
        ]

    def restore(self, state: list[Any]) -> None:
        for client, charge, case in state:
            key = charge if isinstance(charge, str) else (charge[0], charge[1])
            self._cases.setdefault(client, {})[key] = Case(**case)
