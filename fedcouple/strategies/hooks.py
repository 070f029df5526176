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
        self._configuring = True
        try:
            instructions = list(method(self, *args, **kwargs))
        finally:
            self._configuring = False
        given = inspect.signature(method).bind(self, *args, **kwargs)  # an override may rename them
        return after(self, instructions, *given.args[1:], **given.kwargs)

    surrounded.surrounded = surrounded  # type: ignore[attr-defined]
    setattr(kind, name, surrounded)
