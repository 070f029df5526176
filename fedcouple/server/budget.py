"""The privacy that a job has spent before it starts, and will have spent at its end."""

from fedcouple.config import Config
from fedcouple.defence.privacy import Guarantee, Privacy
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.ledger import restore_charges
from fedcouple.server.catalogue import build_strategy, is_private
from fedcouple.tasks.loading import shared_task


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
