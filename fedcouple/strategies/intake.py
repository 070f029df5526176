"""Decodes each reply once, and rejects the unusable ones one by one."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcouple.defence.layout import MASK_VALUE, Arrays, Layout
from fedcouple.defence.updates import Updates, low_median
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.strategies.codec import Decoder, MalformedError, decode
from fedcouple.strategies.forms import Form, counterparts, form_of, shapes_of, vote

ABSURD_NORM = 1e6  # times the model's own
ABSURD_COUNT = 1e12  # for a change in a counter
MAX_CLAIM = 1e18


@dataclass
class Submission:
    """A reply, whichever of Flower's APIs it came through."""

    client: str
    source: Any = None  # the reply itself
    claim: Any = None  # the number of examples
    metrics: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, bytes] = field(default_factory=dict)
    problem: str = ""
    structural: bool = False  # the problem lies in how the reply is built, not in an accident or its values
    weight: float = 0.0  # the claim as bounded, once the reply has passed

    def refuse(self, problem: str, *, structural: bool = False) -> Submission:
        if not self.problem:
            self.problem, self.structural = problem, structural
        return self


def printable(text: object, limit: int = 200) -> str:
    """A client's text, made safe for a log line."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:limit])


def admit(submissions: Iterable[Submission], asked: Collection[str] | None) -> list[Submission]:
    """The submissions, with one for each silent client. At most one from each client asked has no problem."""
    submissions, heard = list(submissions), set()
    for submission in submissions:
        claim = submission.claim
        if asked is not None and submission.client not in asked:
            submission.refuse("was not asked in this round")
        elif submission.client in heard:
            submission.refuse("a second reply in one round")
        elif isinstance(claim, int | float | np.integer | np.floating) and 0 < claim < float("inf"):
            submission.claim = float(min(max(claim, 1e-9), MAX_CLAIM))
        else:
            problem = f"its number of examples is {printable(claim, 40)}, not a positive number"
            submission.refuse(problem, structural=True)
        heard.add(submission.client)
    return submissions + [Submission(c, problem="no reply") for c in asked or () if c not in heard]


def sound(submissions: Iterable[Submission]) -> list[Submission]:
    """Those without a problem, in the order of their clients' names."""
    return sorted((s for s in submissions if not s.problem), key=lambda submission: submission.client)


def rejections(submissions: Iterable[Submission]) -> list[Verdict]:
    return [Verdict(s.client, Outcome.REJECTED, s.problem) for s in submissions if s.problem]


class Intake:
    """Turns replies into updates from the model that was sent.

    deltas: replies hold the trained model minus the one that was sent.
    private: replies may hold no array that was not sent, since its starting point would be theirs.
    """

    def __init__(self, *, deltas: bool = False, private: bool = False) -> None:
        self.deltas, self.private = deltas, private
        self.exact = False  # whether replies must have the form of the model, whatever most of them do
        self._layout: Layout | None = None
        self._decoders: dict[str, Decoder] = {}
        self._form: Form = ()
        self._settled: Form | None = None  # the form of the last usable replies
        self._last_sent: Form = ()

    def updates(self, sent: Arrays, submissions: Sequence[Submission], seats: int) -> Updates | None:
        """Those of the usable submissions, if there are any. The others are given their problem."""
        sent_form = form_of(sent)
        if self._settled and sent_form != self._last_sent:
            known = shapes_of(self._settled), shapes_of(self._last_sent)
            self._settled = self._settled if shapes_of(sent_form) in known else None
        self._last_sent = sent_form

        models = self._as_expected(submissions, sent_form if self.exact else self._settled)
        if models is None:
            models = self._as_agreed(sent, sent_form, submissions, seats)
        if not models:
            return None
        base = self._base(sent, models)
        if self._layout is None:
            self._layout = Layout({name: base[name].reshape(shape) for name, shape, _ in self._form})
        if self.deltas:
            with np.errstate(all="ignore"):
                models = [{name: base[name] + delta[name] for name in base} for delta in models]
        decoded = sound(submissions)
        updates = Updates(self._layout, base, [submission.client for submission in decoded], models)
        for row, problem in _bad_values(updates).items():
            decoded[row].refuse(problem)
        usable = np.array([not submission.problem for submission in decoded])
        if not usable.any():
            return None
        self._settled = self._form
        return updates.subset(usable)

    def _expect(self, form: Form) -> None:
        if form != self._form:
            self._form, self._layout = form, None
            self._decoders = {name: Decoder(name, shape, dtype) for name, shape, dtype in form}

    def _as_expected(self, submissions: Sequence[Submission], form: Form | None) -> list[Arrays] | None:
        """The usual round, in which no reply needs a closer look."""
        if form:
            self._expect(form)
            with contextlib.suppress(MalformedError):
                return [self._decode(submission.arrays) for submission in submissions]
        return None

    def _as_agreed(
        self, sent: Arrays, sent_form: Form, submissions: Sequence[Submission], seats: int
    ) -> list[Arrays]:
        forms: dict[str, Form] = {}
        for submission in () if self.exact else submissions:
            with contextlib.suppress(MalformedError):
                own = form_of({name: decode(name, data) for name, data in submission.arrays.items()})
                if any(dtype.kind == "f" for _, _, dtype in own):
                    forms[submission.client] = own
        form = vote(list(forms.values()), sent_form, self._settled, seats)
        origins = counterparts(sent, {name: shape for name, shape, _ in form})
        if origins is None or (self.private and len(origins) < len(form)):
            form = sent_form
        if form and not any(dtype.kind == "f" for _, _, dtype in form):
            Layout(sent)  # raises, and says why there is nothing to screen
        self._expect(form)
        # Sites differ in float width with their data. Only a width that no other reply has is a fault.
        widths = Counter(map(frozenset, forms.values()))
        models = []
        for submission in submissions:
            own = forms.get(submission.client, ())
            try:
                if not form:
                    raise MalformedError("it holds no floating-point array that can be decoded")
                shared = widths[frozenset(own)] > 1 or len(forms) == 2
                models.append(self._decode(submission.arrays, cast=shared and _kinds(own) == _kinds(form)))
            except MalformedError as problem:
                submission.refuse(str(problem), structural=True)
        return models

    def _decode(self, arrays: Mapping[str, bytes], *, cast: bool = False) -> Arrays:
        if arrays.keys() != self._decoders.keys():
            missing = [name for name in self._decoders if name not in arrays]
            extra = [name for name in arrays if name not in self._decoders]
            raise MalformedError(
                f"array {missing[0]!r} is missing" if missing else f"unexpected array {extra[0][:80]!r}"
            )
        return {name: decoder.flat(arrays[name], cast=cast) for name, decoder in self._decoders.items()}

    def _base(self, sent: Arrays, models: Sequence[Arrays]) -> Arrays:
        """The flat arrays that updates are measured from. For one that was not sent, the replies' median."""
        origins = counterparts(sent, {name: shape for name, shape, _ in self._form}) or {}
        base = {}
        for name, _, dtype in self._form:
            if name in origins:
                with np.errstate(all="ignore"):
                    base[name] = sent[origins[name]].astype(dtype, copy=False).ravel()
            elif self.deltas:
                base[name] = np.zeros_like(models[0][name])
            else:
                base[name] = low_median([model[name] for model in models])
        return base


def _kinds(form: Form) -> dict[str, str]:
    return {name: dtype.kind for name, _, dtype in form}


def _bad_values(updates: Updates) -> dict[int, str]:
    layout, base, problems = updates.layout, updates.base, {}

    def blame(rows: Any, problem: str) -> None:
        problems.update(dict.fromkeys(np.flatnonzero(rows).tolist(), problem))

    def stacked(name: str) -> np.ndarray:
        return np.array([model[name] for model in updates.models], np.float64)

    for name in layout.counters:
        absurd = ~(np.abs(stacked(name) - base[name]) <= ABSURD_COUNT)
        blame(absurd.any(axis=1), f"array {name!r} has absurd values")
    for name in layout.masks:
        blame(_altered_masks(stacked(name)), f"array {name!r} differs from the other clients'")
    for name in layout.variances:
        negative = np.array([model[name] for model in updates.models]) < 0
        blame(negative.any(axis=1), f"variance {name!r} is negative")
    if not (updates.norms <= ABSURD_NORM).all():
        size = np.linalg.norm([np.linalg.norm(base[name].astype(np.float64)) for name in layout.spans])
        for row in np.flatnonzero(~(updates.norms <= ABSURD_NORM * max(1.0, float(size)))):
            finite = all(np.isfinite(updates.models[row][name]).all() for name in layout.spans)
            problems[int(row)] = (
                "its values are absurdly large" if finite else "its values are not all finite"
            )
    return problems


def _altered_masks(values: np.ndarray) -> np.ndarray:
    """The rows that differ where most agree. Where the finite values vary, only the others must agree."""
    usual = low_median(list(values))
    same = (values == usual) | (np.isnan(values) & np.isnan(usual))
    finite = np.abs(usual) < MASK_VALUE
    # A quantiser's range starts out infinite, and is then each client's own.
    if finite.all() or 2 * same.all(axis=1).sum() <= len(values):
        same |= (np.abs(values) < ABSURD_COUNT) & finite
    return np.asarray(~same.all(axis=1))
