"""A strategy's rounds, apart from which of Flower's APIs carries the messages."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.pipeline import Pipeline, RoundResult
from fedcouple.defence.privacy import Privacy
from fedcouple.defence.rules.base import Mean, Rule, shares
from fedcouple.defence.screening.screen import Screen
from fedcouple.defence.updates import Updates, low_median
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.defence.weights import WeightBound
from fedcouple.errors import FedcoupleError
from fedcouple.runs.ledger import restore_charges, save_charges
from fedcouple.strategies.combinations import refuse_unsafe_callers
from fedcouple.strategies.deltas import SmallReply
from fedcouple.strategies.forms import counterparts
from fedcouple.strategies.hosting import current_host, host_of
from fedcouple.strategies.intake import Intake, Submission, admit, rejections, sound
from fedcouple.strategies.metrics import refuse_empty_reports
from fedcouple.strategies.recording import Recording, same_arrays, scores_in
from fedcouple.strategies.sampling import Sampler, uniform

logger = logging.getLogger("flwr")
_thread_pools = cache(ThreadpoolController)

EVALUATION_IS_PUBLIC = "clients' evaluation metrics are released without noise"
DIFFERENT_MODELS = "Clients are sent different models. The filter measures every update from the first."


@dataclass(frozen=True)
class Passed:
    """A reply that passed, with its arrays brought within the norm bound."""

    submission: Submission
    arrays: Arrays
    weight: float  # its bounded number of examples, times the screen's factor


Aggregator = Callable[[list[Passed]], Arrays | None]
"""Somebody else's way from the replies that passed, in their order of arrival, to the round's arrays."""


class Coordinator:
    """Takes a round's submissions in, runs the pipeline, then reports and records what it decided."""

    def __init__(
        self,
        name: str,
        rule: Rule | None,
        screen: Screen | None,
        privacy: Privacy | None,
        *,
        output_layer: str | int | None = None,
        class_names: Sequence[str] | None = None,
        run_folder: Path | str | None = None,
        sampler: Sampler | None = None,
        seed: int | None = None,
        on_verdict: Callable[[int, Verdict], object] | None = None,
        clients_send: str | None = None,
    ) -> None:
        if clients_send not in (None, "models", "deltas"):
            raise ValueError(f"clients_send must be 'models' or 'deltas', not {clients_send!r}.")
        if on_verdict is not None and not callable(on_verdict):
            raise TypeError("on_verdict must be a function of the round's number and a Verdict.")
        class_names = None if class_names is None else [str(name) for name in class_names]
        if screen:
            screen.class_names = class_names
        layer = None if output_layer is None else str(output_layer)
        self.pipeline = Pipeline(
            rule or Mean(), screen=screen, privacy=privacy, output_layer=layer, seed=seed
        )
        self.intake = Intake(deltas=clients_send == "deltas", private=privacy is not None)
        self.sampler, self.on_verdict = sampler, on_verdict
        self.model: Arrays = {}  # the global model as it stands
        self.rounds_done = 0
        self.last_round: RoundResult | None = None
        self.evaluation_rejections: list[Verdict] = []
        self._watches_for_deltas = clients_send is None and screen is not None and privacy is None
        self._small_reply: SmallReply | None = None
        self._layout: Layout | None = None
        self._asked: list[str] | None = None
        self._evaluators: Collection[str] | None = None
        self._population = 0
        self._is_open = self._has_trained = False
        self._last_fault: str | None = None
        self._noticed: set[str] = set()
        self._unrecorded: dict[str, Any] | None = None  # the scores of a round that is held back for them
        self._resumes = False
        self.banned_by_operator: Mapping[str, str] = {}  # another thread may put a new one in its place
        self.is_replaying = self._was_replaying = (
            False  # the app is going through a round that is already recorded
        )
        self._replays = 0
        self._recording: Recording | None = None
        self._name, self._class_names = name, class_names
        self._own_folder = None if run_folder is None else Path(run_folder)
        self._has_met_host = False
        if self._own_folder and (host := current_host()):
            host.propose(self._own_folder)
        elif self._own_folder:
            self._take_up(Recording(self._own_folder, name, class_names))

    def _take_up(self, recording: Recording) -> None:
        self._recording = recording
        if checkpoint := recording.folder.checkpoint():
            recorded = recording.folder.evidence(until=checkpoint.round, skip_damaged=True)
            self.pipeline.restore(checkpoint.defence, recorded)
            if self.pipeline.privacy:
                restore_charges(recording.folder, self.pipeline.privacy)
            self.model, self.rounds_done, self._resumes = checkpoint.model, checkpoint.round, True

    def _meet_host(self) -> None:
        """Not when it is made: a strategy may be only the aggregator of another.

        The app does not know that its run is resumed, and counts from round 1. So its first rounds ask
        nobody, and give it the recorded model.
        """
        if self._has_met_host or not (host := current_host()):
            return
        self._has_met_host, known = True, self.rounds_done
        if folder := host.adopt(self):
            self._take_up(
                Recording(folder, self._name, self._class_names).adopted(self._name, self._class_names)
            )
            self._replays = self.rounds_done - known
        elif self._own_folder:
            self._take_up(Recording(self._own_folder, self._name, self._class_names))

    @property
    def banned(self) -> dict[str, str]:
        return {**(self.pipeline.screen.banned if self.pipeline.screen else {}), **self.banned_by_operator}

    def eligible(self, clients: Iterable[str]) -> list[str]:
        banned = self.banned
        return sorted(client for client in clients if client not in banned)

    def draw(self, number: int, clients: Iterable[str], seats: int, *, training: bool) -> Sequence[str]:
        """The clients to ask. Where bans leave too few, all the rest."""
        if training and self.last_round is None:  # later, too few clients cost a round and not the run
            self.pipeline.rule.check_seats(seats)
        sampler = (training and self.sampler) or partial(uniform, self.pipeline.seed)
        eligible = self.eligible(clients)
        return sampler(max(number, self.rounds_done + training), eligible, min(seats, len(eligible)))

    def model_to_resume(self, given: Callable[[], Arrays]) -> Arrays | None:
        """The run folder's last model, in place of the app's first one unless that is a checkpoint's."""
        self._meet_host()
        resumes, self._resumes = self._resumes, False
        if not (resumes and self._recording) or (
            self._recording.has_model(model := given()) and not self._replays
        ):
            return None
        path = self._recording.folder.path
        origins = counterparts(model, {name: array.shape for name, array in self.model.items()})
        if model and not origins:
            raise FedcoupleError(f"The run in {path} trained another model. Choose another run_folder.")
        logger.warning("Resuming with the model of round %d in %s.", self.rounds_done, path)
        return self.model

    def note_unnamed(self, clients: Iterable[str]) -> None:
        if any(clients) and self.pipeline.screen:
            self.notice(
                "Some nodes have no registered name, so they may be unauthenticated. Unless the SuperLink "
                "runs with --enable-supernode-auth, a node can shed its ban by reconnecting under a new id."
            )

    def begin_round(self, *, evaluates: bool) -> None:
        """Before anybody is asked. If clients will evaluate, the round must never show an ε."""
        self._meet_host()
        self._was_replaying, self.is_replaying = self.is_replaying, self._replays > 0
        if self.is_replaying:
            self._replays -= 1
            return
        self.record()
        if host := host_of(self):
            host.before_round(self)
        if evaluates:
            self.void_privacy(EVALUATION_IS_PUBLIC)
        if self._recording:  # a strategy that was unpickled may find later rounds there
            self.rounds_done = max(self.rounds_done, self._recording.open())
        if self.pipeline.screen:
            refuse_unsafe_callers()
            if self._is_open:
                self.notice(
                    "The last round never reached the filter, so nothing was screened. "
                    "A subclass that overrides the aggregation must call the method that it overrides."
                )

    def open_round(self, model: Arrays, asked: Iterable[str], connected: Iterable[str]) -> None:
        """`model` is what the clients were sent."""
        if not model and (self.intake.private or self.intake.deltas):
            raise FedcoupleError("Noise and deltas need a first model to start from, and this one is empty.")
        if self._was_replaying and self.intake.deltas and not same_arrays(model, self.model):
            raise FedcoupleError(
                "The app adds up the deltas itself, so it cannot be given the recorded model."
            )
        if self._small_reply:
            self._small_reply.check(model)
        self.model, self._asked, self._resumes = model, list(dict.fromkeys(asked)), False
        self._population = len(self.eligible({*connected, *self._asked}))
        self._is_open = bool(self._asked)

    def close_round(
        self, number: int, submissions: Iterable[Submission], aggregator: Aggregator | None = None
    ) -> tuple[Arrays | None, RoundResult, list[Submission]]:
        """The round's arrays or None, its account, and the submissions that were used."""
        if self._asked is None:
            raise RuntimeError(
                "Configure the round first: updates are measured from the model that was sent."
            )
        # Flower counts from 1 again when a strategy is started a second time.
        number, self._is_open, self._small_reply = max(number, self.rounds_done + 1), False, None
        submissions = admit(submissions, self._asked)
        # The products here are small, and BLAS threads that spin between them cost more than they save.
        with _thread_pools().limit(limits=1, user_api="blas"):
            updates = self.intake.updates(self.model, sound(submissions), len(self._asked))
            self._raise_if_misbuilt(submissions)
            if updates is None:
                privacy = self.pipeline.privacy
                arrays, result = None, RoundResult(number, privacy=privacy.guarantee() if privacy else None)
            else:
                arrays, result = self._aggregate(number, updates, submissions, aggregator)
                if self._watches_for_deltas and self.model:
                    self._small_reply = SmallReply.find(updates, result)
        kept = {verdict.client for verdict in result.verdicts if not verdict.outcome.kept_out}
        used, limit = [s for s in sound(submissions) if s.client in kept], self.pipeline.weight_bound.limit
        for submission in used:
            submission.weight = min(submission.claim, limit)
        verdicts = sorted([*result.verdicts, *rejections(submissions)], key=lambda verdict: verdict.client)
        self.last_round = result = replace(result, verdicts=verdicts)
        self.rounds_done, self._unrecorded = number, {}
        if host := host_of(self):
            self._unrecorded |= host.after_round(result)
        self._has_trained |= arrays is not None
        self._announce(result, changed=arrays is not None)
        return arrays, result, used

    def _aggregate(
        self, number: int, updates: Updates, submissions: list[Submission], aggregator: Aggregator | None
    ) -> tuple[Arrays | None, RoundResult]:
        self._fit(layout := updates.layout)
        claims, sent = [submission.claim for submission in sound(submissions)], self.model
        context: dict[str, Any] = {"population": self._population, "comparable": bool(sent)}
        arrays: Arrays | None
        if aggregator is None:
            arrays, result = self.pipeline.run(
                number, updates, claims, seats=len(self._asked or ()), **context
            )
            if self._recording and self.pipeline.privacy:  # the model goes out before its round is recorded
                save_charges(self._recording.folder, self.pipeline.privacy)
            self.model = arrays or sent
            return arrays and self._as_replied(arrays, updates), result

        screened = self.pipeline.examine(number, updates, claims, **context)
        rows, passed = {client: row for row, client in enumerate(updates.clients)}, []
        for submission in submissions:
            if not submission.problem and (weight := float(screened.weights[rows[submission.client]])):
                row = rows[submission.client]
                model = _shrunk(updates, row, float(screened.shrinks[row]))
                passed.append(Passed(submission, self._as_replied(model, updates), weight))
        arrays = aggregator(passed) if passed else None
        notice = None
        if arrays:
            arrays, notice = self._mended(
                _like(sent, arrays) if self.intake.exact else arrays, layout, passed
            )
        self.model = arrays or sent
        coefficients = shares(screened.weights) * screened.shrinks * bool(arrays)
        result = screened.settle(coefficients, "the aggregator made no model of this round")
        return arrays, replace(result, notices=(*result.notices, notice)) if notice else result

    def _as_replied(self, model: Arrays, updates: Updates) -> Arrays:
        """A model in the terms that the clients use."""
        if not self.intake.deltas:
            return model
        with np.errstate(all="ignore"):
            return {
                name: a if a.dtype == bool else np.asarray(a - updates.base[name].reshape(a.shape))
                for name, a in model.items()
            }

    def _mended(
        self, arrays: Arrays, layout: Layout, passed: list[Passed]
    ) -> tuple[Arrays | None, str | None]:
        """Somebody else's result, without what would end all training, and what was wrong with it."""
        if not all(np.isfinite(arrays[name]).all() for name in layout.spans if name in arrays):
            return None, "The aggregator's result is not finite, and is not used."
        mended, notice = dict(arrays), None
        for name in () if self.intake.deltas else layout.variances:
            if name in arrays and arrays[name].shape == layout.shapes[name] and (arrays[name] < 0).any():
                notice = "The aggregator made a variance negative. The clients' median takes its place."
                usual = low_median([reply.arrays[name] for reply in passed])
                mended[name] = np.where(arrays[name] < 0, usual, arrays[name]).astype(arrays[name].dtype)
        return mended, notice

    def _fit(self, layout: Layout) -> None:
        if layout is not self._layout:
            if lack := self.pipeline.fit(layout):
                self.notice(f"{lack} Updates are judged on all layers together, and no flip can be named.")
            self._layout = layout
        if not self.model:
            self.notice("The first model is empty, so its round is averaged without screening.")

    def _raise_if_misbuilt(self, submissions: list[Submission]) -> None:
        """One fault in every reply lies in the app. Once training works, it must also last two rounds."""
        faults = Counter(submission.problem for submission in submissions if submission.structural)
        earlier, self._last_fault = self._last_fault, None
        if len(faults) != 1 or sound(submissions):
            return
        [(self._last_fault, count)] = faults.items()
        if 2 * count > len(self._asked or ()) and (not self._has_trained or earlier == self._last_fault):
            raise FedcoupleError(f"Every reply was rejected for the same reason: {self._last_fault}.")

    def open_evaluation(self, asked: Collection[str]) -> None:
        self._evaluators = asked

    def admit_evaluations(self, submissions: Iterable[Submission]) -> list[Submission]:
        """The usable ones, each with its bounded weight."""
        submissions, self._evaluators = admit(submissions, self._evaluators), None
        refuse_empty_reports(sound(submissions))
        admitted = sound(submissions)
        weights = WeightBound().bound([s.client for s in admitted], [s.claim for s in admitted])
        for submission, weight in zip(admitted, weights, strict=True):
            submission.weight = float(weight)
        self.evaluation_rejections = rejections(submissions)
        for verdict in self.evaluation_rejections:
            logger.warning("Client %s's evaluation rejected: %s", verdict.client, verdict.reason)
        if admitted:
            self.void_privacy(EVALUATION_IS_PUBLIC)
        return admitted

    def void_privacy(self, reason: str) -> None:
        """Withdraw the guarantee, also from the round that has just been closed."""
        if privacy := self.pipeline.privacy:
            privacy.void(reason)
            self.notice(f"No privacy guarantee: {reason}.")
            if self.last_round:
                self.last_round = replace(self.last_round, privacy=privacy.guarantee())

    def add_scores(self, metrics: Mapping[str, Any] | None, *, final: bool = False) -> None:
        """The last round's evaluation. The server's own is `final`, and the clients' does not replace it."""
        if self._unrecorded is not None and metrics:
            scores = scores_in(metrics)
            self._unrecorded = self._unrecorded | scores if final else scores | self._unrecorded

    @property
    def records(self) -> bool:
        return self._recording is not None

    def adopt(self, model: Callable[[], Arrays]) -> None:
        """Record what the app made of the last round's arrays, which a subclass may have changed."""
        if self._recording and self._unrecorded is not None:
            self.model = model()

    def record(self) -> None:
        """Write the last round down, once."""
        scores, self._unrecorded = self._unrecorded, None
        if self._recording and self.last_round and scores is not None:
            self._recording.append(self.last_round, scores, self.model, self.pipeline.state())

    def finish(self) -> None:
        self.record()
        if self.last_round and self.last_round.verdicts and not self._has_trained:
            logger.error("No round had a usable update, so the model is untrained. The verdicts say why.")
        if self._recording:
            self._recording.complete(self.model, self.banned)

    def release_folder(self) -> None:
        if self._recording:
            self._recording.close()

    def _announce(self, result: RoundResult, *, changed: bool) -> None:
        for notice in result.notices:
            self.notice(notice)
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
            if self.on_verdict:
                try:
                    self.on_verdict(result.number, verdict)
                except Exception:  # an alert that cannot be sent must not end the training
                    logger.exception("on_verdict failed for client %s.", verdict.client)
        if result.privacy and result.privacy.void_because:
            self.notice(f"No privacy guarantee: {result.privacy.void_because}.")
        if result.verdicts and not changed:
            logger.warning("Round %d had no usable update; the model is kept.", result.number)

    def notice(self, text: str) -> None:
        """Log a warning, once."""
        if text not in self._noticed:
            self._noticed.add(text)
            logger.warning(text)


def _like(model: Arrays, arrays: Arrays) -> Arrays:
    """An aggregator's result in the model's order and dtypes."""
    for name, array in model.items():
        if name not in arrays or arrays[name].shape != array.shape:
            found = f"one of shape {arrays[name].shape}" if name in arrays else "none"
            raise FedcoupleError(
                f"The strategy must return {name!r} in shape {array.shape}, but gave {found}."
            )
    return {name: arrays[name].astype(array.dtype) for name, array in model.items()}


def _shrunk(updates: Updates, row: int, factor: float) -> Arrays:
    """One client's model, with its update multiplied by `factor`."""
    layout, model = updates.layout, dict(updates.models[row])
    for name in layout.spans if factor < 1 else ():
        values = updates.base[name] + factor * updates.array(name, slice(row, row + 1))[0]
        model[name] = values.astype(layout.dtypes[name])
    return {name: values.reshape(layout.shapes[name]) for name, values in model.items()}
