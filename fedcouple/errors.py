"""Errors whose message is written for the user."""

from collections.abc import Iterable


class FedcoupleError(Exception):
    """A failure with a known cause. Commands print it without a traceback."""


class SettingsError(FedcoupleError, ValueError):
    """Everything that is wrong with a set of settings."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        super().__init__("Bad settings:\n" + "\n".join(f"  - {problem}" for problem in self.problems))
