"""Decodes each reply once, and rejects the unusable ones one by one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord

from fedcouple.defence.layout import Arrays, Layout
from fedcouple.defence.updates import Updates
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.strategies.codec import NUMPY_FORMAT, Decoder, MalformedError

ABSURD_NORM = 1e6  # times the model's own
ABSURD_COUNT = 1e12  # for a change in an integer buffer
MAX_CLAIM = 1e18


@dataclass
class Submission:
    """A reply, whichever of Flower's APIs it came through."""

    client: str
    arrays: Mapping[str, bytes] = field(default_factory=dict)
    claim: Any = None  # the number of examples, as sent
    problem: str = ""
    source: Any = None  # the reply itself


def printable(text: object, limit: int = 200) -> str:
    """A client's text, made safe for a log line."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:limit])


def submission_of(reply: Message, client: str, weight_key: str, *, with_arrays: bool) -> Submission:
    if reply.has_error():
        return Submission(client, problem=f"error {reply.error.code}: {printable(reply.error.reason)}")
    records = list(reply.content.values())
    metrics = [record for record in records if isinstance(record, MetricRecord)]
    if len(metrics) != 1:
        return Submission(client, problem=f"{len(metrics)} metric records, not 1")
    submission = Submission(client, claim=metrics[0].get(weight_key), source=reply)
    if with_arrays:
        models = [record for record in records if isinstance(record, ArrayRecord)]
        if len(models) != 1:
            return Submission(client, problem=f"{len(models)} array records, not 1")
        submission.arrays = {
            name: a.data if a.stype == NUMPY_FORMAT else b"" for name, a in models[0].items()
        }
    return submission


def admit(
    submissions: Iterable[Submission], asked: Collection[str] | None
) -> tuple[list[Submission], list[Verdict]]:
    """At most one sound submission from each client that was asked, in the order of their names."""
    admitted, rejected, heard = [], [], set()
    for submission in submissions:
        claim, problem = submission.claim, submission.problem
        if not problem and asked is not None and submission.client not in asked:
            problem = "was not asked in this round"
        elif submission.client in heard:
            problem = problem or "a second reply in one round"
        elif not problem and not (isinstance(claim, int | float) and 0 < claim < float("inf")):
            problem = f"its number of examples is {printable(claim, 40)}, not a positive number"
        heard.add(submission.client)
        if problem:
            rejected.append(rejection(submission.client, problem))
        else:
            submission.claim = float(min(max(claim, 1e-9), MAX_CLAIM))
            admitted.append(submission)
    rejected += [rejection(client, "no reply") for client in asked or () if client not in heard]
    return sorted(admitted, key=lambda submission: submission.client), rejected


def rejection(client: str, reason: str) -> Verdict:
    return Verdict(client, Outcome.REJECTED, reason, weight=0.0)


class Intake:
    """Checks submitted models against the global one."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._decoders = {
            name: Decoder(name, shape, layout.dtypes[name]) for name, shape in layout.shapes.items()
        }

    def updates(self, base: Arrays, submissions: Sequence[Submission]) -> tuple[Updates, list[Verdict]]:
        """`base` holds the global model's flat arrays."""
        clients, models, rejected = [], [], []
        for submission in submissions:
            try:
                models.append(self._decode(submission.arrays))
                clients.append(submission.client)
            except MalformedError as problem:
                rejected.append(rejection(submission.client, str(problem)))
        updates = Updates(self.layout, base, clients, models)
        if not clients:
            return updates, rejected
        problems = self._bad_values(updates)
        rejected += [rejection(clients[row], problem) for row, problem in problems.items()]
        return updates.subset(np.array([row not in problems for row in range(len(clients))])), rejected

    def _decode(self, arrays: Mapping[str, bytes]) -> dict[str, np.ndarray]:
        if arrays.keys() != self._decoders.keys():
            missing = [name for name in self._decoders if name not in arrays]
            extra = [name for name in arrays if name not in self._decoders]
            raise MalformedError(
                f"array {missing[0]!r} is missing" if missing else f"unexpected array {extra[0][:80]!r}"
            )
        return {name: decoder.flat(arrays[name]) for name, decoder in self._decoders.items()}

    def _bad_values(self, updates: Updates) -> dict[int, str]:
        layout, base, problems = self.layout, updates.base, {}
        for name in layout.buffers:
            change = np.abs(np.array([model[name] for model in updates.models], np.float64) - base[name])
            for row in np.flatnonzero((change > ABSURD_COUNT).any(axis=1)):
                problems[int(row)] = f"array {name!r} has absurd values"
        for name in layout.variances:
            for row in np.flatnonzero((np.array([model[name] for model in updates.models]) < 0).any(axis=1)):
                problems[int(row)] = f"variance {name!r} is negative"
        if not (updates.norms <= ABSURD_NORM).all():
            size = np.linalg.norm([np.linalg.norm(base[name].astype(np.float64)) for name in layout.spans])
            for row in np.flatnonzero(~(updates.norms <= ABSURD_NORM * max(1.0, float(size)))):
                finite = all(np.isfinite(updates.models[row][name]).all() for name in layout.spans)
                problems[int(row)] = (
                    "its values are absurdly large" if finite else "its values are not all finite"
                )
        return problems
