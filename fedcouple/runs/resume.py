"""Finds the round that a run can go on from, and takes its folder back there. It deletes nothing."""

from itertools import count
from pathlib import Path

from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.gaps import rounds_without_line
from fedcouple.runs.lines import encoded
from fedcouple.runs.storage import share, write_atomically

_RESULTS = ("rounds.jsonl", "summary.json", "model.safetensors", "confusion.json")


def resume_point(folder: RunFolder) -> int:
    """The round after which the run goes on. Raises where that would mean starting a run's work again."""
    checkpoint = None
    missing = [number for number in rounds_without_line(folder) if number > folder.inherited_rounds]
    if missing and folder.simulated:  # repeating its rounds gives the same model, and the lines back
        checkpoint = folder.checkpoint(until=missing[0] - 1)
    if checkpoint := checkpoint or folder.checkpoint():
        return checkpoint.round
    last, start = folder.last_round(), folder.inherited_rounds
    if last > start + 1 or folder.numbers_of("checkpoints") or (folder.path / "model.safetensors").exists():
        raise FedcoupleError(
            f"{folder.path} reached round {last}, but has no whole checkpoint to resume from. "
            "Restore its checkpoints folder, or start a new run in another folder. Nothing was changed."
        )
    return start


def rewind(folder: RunFolder, number: int) -> Path | None:
    """Move all that came after a round to a new folder under superseded/, if there is any. Needs the lock."""
    kinds, lines = ("evidence", "checkpoints"), folder.own_rounds()
    later = [folder.file_of(kind, n) for kind in kinds for n in folder.numbers_of(kind) if n > number]
    aside = None
    try:
        for kind in kinds:
            (folder.path / kind).mkdir(exist_ok=True)
        for partial in [*folder.path.glob(".*.partial"), *folder.path.glob("*/.*.partial")]:
            partial.unlink()  # of writes that a kill cut short
        if later or folder.last_round() > number:
            aside = next(path for n in count(1) if not (path := folder.path / "superseded" / str(n)).exists())
            for kind in kinds:
                (aside / kind).mkdir(parents=True)
            for name in _RESULTS:
                if (folder.path / name).exists():
                    share(folder.path / name, aside / name)
            for file in later:
                file.rename(aside / file.relative_to(folder.path))
    except OSError as error:
        raise FedcoupleError(f"Cannot write to {folder.path}: {error}") from error
    write_atomically(folder.path / "rounds.jsonl", encoded(line for line in lines if line["round"] <= number))
    return aside


def check_start(resume: bool, origin: Path | None, origin_round: int | None) -> None:
    if resume and origin:
        raise FedcoupleError("Give --resume or --from, not both.")
    if origin_round is not None and not origin:
        raise FedcoupleError("--from-round needs --from.")


def starting_round(origin: RunFolder, number: int | None) -> int:
    """The round that a new run takes from `origin`: the one asked for, or else the latest."""
    kept = origin.numbers_of("checkpoints")
    if number is not None and number not in kept:
        raise FedcoupleError(f"{origin.path} keeps no checkpoint of round {number}. It has: {kept}.")
    if not (checkpoint := origin.checkpoint(number)):
        raise FedcoupleError(f"{origin.path} has no whole checkpoint, so there is nothing to start from.")
    return checkpoint.round
