"""A job's privacy: the noise that its target allows, what it has spent, and what it will have spent."""

from pydantic import ValidationError

from fedcouple import plugins
from fedcouple.config import Config
from fedcouple.defence.privacy import Guarantee, Privacy, noise_multiplier_for
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.ledger import restore_charges
from fedcouple.server.catalogue import build_strategy, is_private
from fedcouple.settings import Flat, describe_error, validate
from fedcouple.tasks.loading import shared_task

TARGET, MULTIPLIER = "strategy.target-epsilon", "strategy.noise-multiplier"


def with_noise_for_target(flat: Flat) -> tuple[Flat, list[str]]:
    """The settings with the noise multiplier in place of a target ε, and what is wrong with that target.

    A run records the multiplier, so neither a sweep's shared rounds nor a longer resume can change it.
    """
    if TARGET not in flat or plugins.is_import_path((config := validate(flat)[0]).strategy.name):
        return flat, []
    rest = {key: value for key, value in flat.items() if key != TARGET}
    if "noise_multiplier" in (options := config.strategy.options):
        return rest, [f"{TARGET}: give either this or {MULTIPLIER}"]
    given = {key: options[key] for key in ("target_epsilon", "delta") if key in options}
    try:
        return rest | {MULTIPLIER: noise_multiplier_for(rounds=config.federation.rounds, **given)}, []
    except ValidationError as error:
        # Any multiplier lets the rest be checked, and the strategy reports a bad δ itself.
        faults = [describe_error(d, "strategy") for d in error.errors() if d["loc"] != ("delta",)]
        return rest | {MULTIPLIER: 1.0}, faults


def privacy_so_far(config: Config, folder: RunFolder, done: int, *, seeded: bool) -> Privacy | None:
    """What a run that goes on after round `done` has already spent, if it adds noise."""
    if not is_private(config.strategy):
        return None
    # With no evaluation Flower would warn, and this strategy runs no round.
    pipeline = build_strategy(config, shared_task(config.data), fraction_evaluate=1.0).pipeline
    privacy = pipeline.privacy
    assert privacy is not None
    if not seeded and restore_charges(folder, privacy):
        return privacy
    is_own = done in folder.numbers_of("checkpoints")
    if done and (
        checkpoint := (folder if is_own else RunFolder(folder.about["origin"]["path"])).checkpoint(done)
    ):
        pipeline.restore(checkpoint.defence)
    if not seeded and (last := max([folder.last_round(), *folder.numbers_of("evidence")])):
        # Version 0.2 kept no account. Where it was stopped, one more model may have gone out unrecorded.
        was_stopped = folder.summary()["status"] != "completed"
        privacy.charge(seeded=False, rounds=max(last - done, int(was_stopped)))
    return privacy


def final_guarantee(config: Config, folder: RunFolder, done: int) -> Guarantee | None:
    """The guarantee after the run's last round, if no round is repeated or goes without updates."""
    if privacy := privacy_so_far(config, folder, done, seeded=folder.simulated):
        privacy.charge(seeded=folder.simulated, rounds=config.federation.rounds - done)
        return privacy.guarantee()
    return None
