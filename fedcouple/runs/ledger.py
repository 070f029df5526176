"""The privacy account of a run whose noise cannot be drawn again.

A checkpoint lands while the next round is under way, and can be lost. The rounds that a resumed run then
repeats get new noise, so each attempt counts. A simulation repeats them exactly, and needs none of this.
"""

from fedcouple.defence.privacy import Privacy
from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import read_json, write_json

FILE = "privacy.json"


def save_charges(folder: RunFolder, privacy: Privacy) -> None:
    """Call before anything that the charges cover is sent, written or printed."""
    write_json(folder.path / FILE, privacy.state())


def restore_charges(folder: RunFolder, privacy: Privacy) -> bool:
    """Whether the run has an account."""
    if not (file := folder.path / FILE).exists():
        return False
    try:
        privacy.restore(read_json(file))
    except (FedcoupleError, KeyError) as error:
        raise FedcoupleError(
            f"{file} is damaged. Delete it to count the privacy spent from the recorded rounds alone."
        ) from error
    return True
