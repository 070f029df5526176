"""Which arrays a round's replies should hold.

Flower lets clients return other arrays than they were sent: fewer, renamed or in another width.
So the replies settle it among themselves, and only one that differs from the rest is at fault.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedcouple.defence.layout import Arrays

Form = tuple[tuple[str, tuple[int, ...], np.dtype], ...]
"""Each array's name, shape and dtype, in order."""


def form_of(arrays: Arrays) -> Form:
    return tuple((name, array.shape, array.dtype) for name, array in arrays.items())


def shapes_of(form: Form) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((name, shape) for name, shape, _ in form)


def vote(forms: Sequence[Form], sent: Form, settled: Form | None, seats: int) -> Form:
    """The form for this round. One that earlier rounds `settled` on stands while two replies keep to it."""
    counts = Counter(map(shapes_of, forms))
    usual = sent if settled is None or not counts[shapes_of(settled)] else settled
    shapes = shapes_of(usual)
    if counts and not (settled and counts[shapes_of(settled)] > 1):
        [(commonest, count)] = counts.most_common(1)
        if 2 * count > (seats if settled else len(forms)) or not usual:
            shapes = commonest
    holders = Counter(form for form in forms if shapes_of(form) == shapes)
    if not holders:
        return settled or sent
    form = max(holders, key=lambda form: (holders[form], set(form) == set(usual)))
    order = {name: position for position, (name, _, _) in enumerate(sent)}
    if all(name in order for name, _, _ in form):
        return tuple(sorted(form, key=lambda entry: order[entry[0]]))
    return form


def counterparts(sent: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str] | None:
    """For each array of the replies, the one that it was trained from, if there is one.

    None where the replies give one of the model's arrays another shape.
    """
    shared = [name for name in shapes if name in sent]
    if any(sent[name].shape != shapes[name] for name in shared):
        numbered = all(name.isdigit() for name in shapes)
        return _in_order(sent, shapes) if numbered else None
    found = {name: name for name in shared}
    spare = {name: array for name, array in sent.items() if name not in found}
    renamed = {name: shape for name, shape in shapes.items() if name not in found}
    for name, shape in renamed.items():
        alike = [old for old in spare if name.endswith(f".{old}") or old.endswith(f".{name}")]
        if alike := [old for old in alike if spare[old].shape == shape]:
            found[name] = min(alike, key=lambda old: abs(len(old) - len(name)))
    return found if len(found) > len(shared) else found | (_in_order(spare, renamed) or {})


def _in_order(sent: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str] | None:
    """Matches by shape alone, where the replies hold some of the model's arrays in the model's order."""
    rest, found = iter(sent), {}
    for name, shape in shapes.items():
        if (match := next((old for old in rest if sent[old].shape == shape), None)) is None:
            return None
        found[name] = match
    return found
