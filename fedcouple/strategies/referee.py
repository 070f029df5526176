"""A strategy's round, apart from which of Flower's APIs carries the messages."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.pipeline import Pipeline, RoundResult
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.strategies.intake import Intake, Submission, admit
from fedcouple.strategies.sampling import Sampler, uniform

logger = logging.getLogger("flwr")
_thread_pools = cache(ThreadpoolController)


class Referee:
    """Seats the clients, takes their submissions in, runs the pipeline and says what it decided."""

    def __init__(self, pipeline: Pipeline, sampler: Sampler | None = None) -> None:
        self.pipeline = pipeline
        self.sampler = sampler or uniform(pipeline.seed)
        self.last_round: RoundResult | None = None
        self.model: Arrays = {}  # the global model as it stands
        self._intake: Intake | None = None
        self._seated: list[str] = []
        self._population = 0
        self._noticed: set[str] = set()

    @property
    def banned(self) -> dict[str, str]:
        return self.pipeline.screen.banned if self.pipeline.screen else {}

    def eligible(self, clients: Collection[str]) -> list[str]:
        return sorted(client for client in clients if client not in self.banned)

    def open_round(self, number: int, model: Arrays, clients: Collection[str], seats: int) -> Sequence[str]:
        """The clients to ask. Where bans leave too few, all the rest."""
        if self._intake is None:  # later, too few clients cost a round and not the run
            self.pipeline.rule.check_seats(seats)
        if self._intake is None or not self._intake.layout.describes(model):
            layout = Layout(model)
            self.pipeline.fit(layout)
            self._intake = Intake(layout)
            if self.pipeline.observer.head is None:
                self._notice(
                    "Found no class output layer, so label flips cannot be named. "
                    "Intake, the norm bound and the spectral check still apply."
                )
        eligible = self.eligible(clients)
        self.model, self._population = model, len(eligible)
        self._seated = list(self.sampler(number, eligible, min(seats, len(eligible))))
        return self._seated

    def close_round(
        self, number: int, submissions: Iterable[Submission]
    ) -> tuple[dict[str, np.ndarray] | None, RoundResult, list[tuple[Submission, float]]]:
        """The next model or None, the round's account, and the submissions used with their bounded claims."""
        if self._intake is None:
            raise RuntimeError(
                "Configure the round first: updates are measured from the model that was sent."
            )
        admitted, rejected = admit(submissions, self._seated)
        base = {name: array.ravel() for name, array in self.model.items()}
        by_client = {submission.client: submission for submission in admitted}
        # The products here are small, and BLAS threads that spin between them cost more than they save.
        with _thread_pools().limit(limits=1, user_api="blas"):
            updates, malformed = self._intake.updates(base, admitted)
            claims = [by_client[client].claim for client in updates.clients]
            model, result = self.pipeline.run(
                number, updates, claims, seats=len(self._seated), population=self._population
            )
        used = [by_client[verdict.client] for verdict in result.verdicts if not verdict.outcome.kept_out]
        verdicts = sorted([*result.verdicts, *rejected, *malformed], key=lambda verdict: verdict.client)
        self.last_round = result = replace(result, verdicts=verdicts)
        self.model = model or self.model
        self._log(result, changed=model is not None)
        limit = self.pipeline.weight_bound.limit
        return model, result, [(submission, min(submission.claim, limit)) for submission in used]

    def void_privacy(self, reason: str) -> None:
        """Withdraw the guarantee, also from the round that has just been closed."""
        if privacy := self.pipeline.privacy:
            privacy.void(reason)
            self._notice(f"No privacy guarantee: {reason}.")
            if self.last_round:
                self.last_round = replace(self.last_round, privacy=privacy.guarantee())

    def _log(self, result: RoundResult, *, changed: bool) -> None:
        for notice in result.notices:
            self._notice(notice)
        if coupling := result.coupling:
            found = f"two populations, λ ≈ {coupling.share:.2f}" if coupling.coupled else "one population"
            logger.info(
                "λ-Coupling: %s (p = %.3f over %d updates)", found, coupling.p_value, coupling.updates
            )
        for verdict in result.verdicts:
            if verdict.reason:
                level = (
                    logging.WARNING if verdict.outcome in (Outcome.BANNED, Outcome.REJECTED) else logging.INFO
                )
                logger.log(level, "Client %s %s: %s", verdict.client, verdict.outcome, verdict.reason)
        if result.privacy and result.privacy.void_because:
            self._notice(f"No privacy guarantee: {result.privacy.void_because}.")
        if not changed:
            logger.warning("Round %d had no usable update; the model is kept.", result.number)

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            logger.warning(text)


class Refereed:
    """What a strategy shows of its referee, on either of Flower's APIs."""

    referee: Referee

    @property
    def last_round(self) -> RoundResult | None:
        """The last round's verdicts, coupling check and privacy guarantee."""
        return self.referee.last_round

    @property
    def model(self) -> Arrays:
        """The global model as it stands, as NumPy arrays by name."""
        return self.referee.model

    @property
    def verdicts(self) -> list[Verdict]:
        """The last round's. A client is named by its registered name, or else by its node id or `cid`."""
        return self.last_round.verdicts if self.last_round else []

    @property
    def banned(self) -> dict[str, str]:
        """The banned clients, each with the reason."""
        return dict(self.referee.banned)
