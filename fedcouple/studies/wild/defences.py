"""The defences that can be scored, by name."""

from collections.abc import Callable

from flwr.serverapp.strategy import Strategy

from fedcouple import plugins
from fedcouple.defence.layout import Arrays
from fedcouple.defence.rules.fltrust import FLTrustRule
from fedcouple.errors import FedcoupleError
from fedcouple.server.catalogue import FILTER, PRIVATE, RULES, TRUSTING
from fedcouple.strategies import CouplingFilter, DefendedStrategy, Krum
from fedcouple.strategies.codec import from_record
from fedcouple.studies.wild.federation import Federation

VALIDATED = f"{FILTER}-validated"
DEFAULTS = [FILTER, VALIDATED, "median", "foolsgold", "lfighter", TRUSTING]


def _validated(federation: Federation) -> Strategy:
    return CouplingFilter(
        validate=lambda arrays: federation.trusted_losses(dict(from_record(arrays))), seed=0
    )


def _fltrust(federation: Federation) -> Strategy:
    def server_update(number: int, model: Arrays) -> Arrays:
        return {name: a - model[name] for name, a in federation.train_on_server(number, dict(model)).items()}

    return DefendedStrategy(rule=FLTrustRule(server_update=server_update), seed=0)


def _krum(federation: Federation) -> Strategy:
    """With the most attackers that its guarantee allows, and keeping all the rest."""
    attackers = max((federation.kind.seats - 3) // 2, 0)
    return Krum(num_malicious_nodes=attackers, num_nodes_to_select=federation.kind.seats - attackers, seed=0)


_BUILDERS: dict[str, Callable[[Federation], Strategy]] = {
    **{name: lambda _, rule=rule: DefendedStrategy(rule=rule(), seed=0) for name, rule in RULES.items()},
    FILTER: lambda _: CouplingFilter(seed=0),
    VALIDATED: _validated,
    TRUSTING: _fltrust,
    "krum": _krum,
}
del _BUILDERS[PRIVATE]  # it has no defaults


def builder(name: str) -> Callable[[Federation], Strategy]:
    """A built-in defence, or the import path of something that makes a strategy without arguments."""
    if plugins.is_import_path(name):
        make = plugins.load(name)
        return lambda _: make()
    if name not in _BUILDERS:
        raise FedcoupleError(
            f"There is no defence {name!r}. Give an import path, or one of: {', '.join(_BUILDERS)}."
        )
    return _BUILDERS[name]
