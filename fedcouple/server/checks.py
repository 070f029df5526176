"""Holds settings against each other and against the data, before anything starts."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fedcouple import plugins
from fedcouple.config import OPTIMIZERS, Config
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.runs.folder import RunFolder
from fedcouple.scenario.attacks import ATTACKS, goal_of, options_of
from fedcouple.scenario.truth import FLIP, Scenario
from fedcouple.server.budget import TARGET, with_noise_for_target
from fedcouple.server.catalogue import build_strategy, is_private
from fedcouple.settings import Flat, flatten, parse_overrides, read_source, validate
from fedcouple.tasks.loading import OWN_FILES, shared_task
from fedcouple.tasks.partitions import partition
from fedcouple.tasks.sites import Site, try_transforms
from fedcouple.tasks.task import Schema, Task

# What earlier versions did where a run's config.toml does not say.
_FORMER_NOISE = {"strategy.noise-multiplier": 0.5, "strategy.clipping-norm": 0.1}
_FORMER_SENDING = {"model.send-frozen": True}
_FORMER_READING = {"data.detect": False}


def checked_config(
    source: str, overrides: Sequence[str] = (), *, simulated: bool = True, resumed: Path | None = None
) -> Config:
    """`resumed` is the folder of the run that these settings are to continue."""
    changes, malformed = parse_overrides(overrides)
    flat, file = read_source(source) | changes, Path(source)
    is_a_runs_own = file.name == "config.toml" and file.with_name("run.json").exists()
    if resumed or is_a_runs_own:
        # The command that began a run under former defaults must go on working for that run.
        recorded = _recorded(RunFolder(resumed or file.parent))
        flat = {key: recorded[key] for key in _former_defaults(flat) if key in recorded} | flat
    return checked(flat, malformed, simulated=simulated)


def _former_defaults(flat: Flat) -> Flat:
    config = validate(flat)[0]
    noise = _FORMER_NOISE if is_private(config.strategy) and TARGET not in flat else {}
    frozen = _FORMER_SENDING if config.model.name != "default" else {}
    return noise | frozen | (_FORMER_READING if config.data.name == OWN_FILES else {})


def _recorded(folder: RunFolder) -> Flat:
    flat = flatten(folder.recorded_settings())
    return _former_defaults(flat) | flat


def recorded_config(folder: RunFolder) -> Config:
    """The settings of a run, with values for any that have been added since."""
    config, bad = validate(_recorded(folder))
    if bad:
        raise SettingsError(f"in {folder.path}, {problem}" for problem in bad.values())
    return config


def checked(flat: Flat, earlier_problems: Sequence[str] = (), *, simulated: bool = True) -> Config:
    """Raises one SettingsError with every problem. Deployed clients bring their own data and attacks."""
    flat, bad_target = with_noise_for_target(flat)
    config, bad = validate(flat)
    problems = [*earlier_problems, *bad.values(), *bad_target]

    def attempt(check: Callable[[], object], key: str = "") -> bool:
        try:
            check()
        except FedcoupleError as error:
            problems.extend(getattr(error, "problems", [f"{key}: {error}" if key else str(error)]))
            return False
        return True

    federation = config.federation
    if federation.per_round > federation.clients and "federation.clients" not in bad:
        problems.append(
            f"federation.per-round: {federation.per_round} seats, but only {federation.clients} clients"
        )
    if simulated or not plugins.is_import_path(config.attack.name):
        attempt(lambda: options_of(config.attack))
    if simulated:
        problems.extend([*_cast_problems(config), *_site_problems(config)])
    data_loads = not {"data.name", "data.path"} & bad.keys() and attempt(lambda: shared_task(config.data))
    task = shared_task(config.data) if data_loads else None
    attempt(lambda: build_strategy(config, task, fraction_evaluate=1.0))
    if task:
        attempt(lambda: _try_own_code(config, task))
    if task and simulated:
        attempt(lambda: partition(task, config.data, federation.clients, config.seed))
        problems.extend(_class_problems(config, task.schema))
        attempt(lambda: try_transforms(config, task))
    if simulated and plugins.is_import_path(config.attack.name):
        attempt(lambda: plugins.load(config.attack.name), "attack.name")
    if problems:
        raise SettingsError(problems)
    return config


def _try_own_code(config: Config, task: Task) -> None:
    model, training = config.model, config.training
    if training.optimizer not in OPTIMIZERS and not plugins.is_import_path(training.optimizer):
        known = f"{', '.join(OPTIMIZERS)}, or an import path"
        raise FedcoupleError(f"training.optimizer: {training.optimizer!r} is not one of {known}")
    own = model.name != "default" or model.loss or model.metrics or task.schema.integers
    if own or training.optimizer not in OPTIMIZERS or training.optimizer_options:
        from fedcouple.server.trial import try_recipe  # loads torch, which the built-in recipes can spare

        try_recipe(config, task)


def _site_problems(config: Config) -> Iterator[str]:
    names = Scenario(config).indices
    for name, group in config.sites.items():
        if group.clients is not None and group.share is not None:
            yield f"sites.{name}: give clients or share, not both"
        for client in set(group.clients or ()) - names.keys():
            yield f"sites.{name}.clients: no {client!r} among client-0 to client-{len(names) - 1}"
    sites = [Site(config, index) for name, index in names.items() if name not in config.federation.exclude]
    departures = {1, *(first for group in config.sites.values() for first, _ in group.outages)}
    for number in sorted(departures):
        if sites and number <= config.federation.rounds and all(site.is_away(number) for site in sites):
            yield f"sites: no client is there in round {number}"


def _cast_problems(config: Config) -> Iterator[str]:
    attack, names = config.attack, Scenario(config).indices
    if attack.name not in ATTACKS and not plugins.is_import_path(attack.name):
        yield f"attack.name: {attack.name!r} is not one of {', '.join(ATTACKS)}, or an import path"
    if not attack.target or (attack.name == FLIP and len(attack.source) != len(attack.target)):
        yield "attack.target: give one target for each source"
    for key in ("exclude", "pardon"):
        for client in getattr(config.federation, key):
            if client not in names:
                yield f"federation.{key}: no {client!r} among client-0 to client-{len(names) - 1}"
    if names.keys() <= set(config.federation.exclude) or (attack.absent and attack.malicious == 1):
        yield "federation.exclude: no client is left to train"


def _class_problems(config: Config, schema: Schema) -> Iterator[str]:
    attack = config.attack
    if attack.malicious and goal_of(attack) == "backdoor" and (schema.integers or not schema.has_one_label):
        yield f"attack.name: {attack.name} needs one class an example, and inputs that are not integers"
    if schema.task == "regression":
        return
    indices: dict[str, list[int]] = {"source": [], "target": []}
    for key, found in indices.items():
        for reference in getattr(attack, key):
            try:
                found.append(schema.class_index(reference))
            except FedcoupleError as error:
                yield f"attack.{key}: {error}"
    if attack.name == FLIP and any(s == t for s, t in zip(*indices.values(), strict=False)):
        yield "attack.target: a class cannot be flipped to itself"
