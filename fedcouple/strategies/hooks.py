"""Lets a subclass choose its clients and messages in any way, and still be screened."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Step = Callable[..., Any]


def surround(kind: type, name: str, after: Step, before: Step | None = None) -> None:
    """Gives the instructions of a `configure_...` method to `after`, which returns those to send.

    Where overrides call one another, only the outermost call counts: its instructions are the ones sent.
    `after` and `before` take the strategy, and `after` then the instructions and the method's arguments.
    """
    method = getattr(kind, name)
    if getattr(method, "surrounded", None) is method:
        return

    @wraps(method)
    def surrounded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(self).get("_configuring"):
            return method(self, *args, **kwargs)
        if before:
            before(self)
        if self.coordinator.is_replaying:
            return []
        self._configuring = True
        try:
            instructions = list(method(self, *args, **kwargs))
        finally:
            self._configuring = False
        given = inspect.signature(method).bind(self, *args, **kwargs)  # an override may rename them
        return after(self, instructions, *given.args[1:], **given.kwargs)

    surrounded.surrounded = surrounded  # type: ignore[attr-defined]
    setattr(kind, name, surrounded)


def bypass_in_replay(kind: type, name: str, instead: Step) -> None:
    """A round that is already recorded has no replies, so no override of a method may run for it."""
    method = getattr(kind, name)
    if getattr(method, "bypassed", None) is method:
        return

    @wraps(method)
    def bypassed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return instead(self) if self.coordinator.is_replaying else method(self, *args, **kwargs)

    bypassed.bypassed = bypassed  # type: ignore[attr-defined]
    setattr(kind, name, bypassed)
