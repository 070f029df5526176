"""Where fedcouple keeps what it can make again."""

import os
from pathlib import Path

CACHE_VARIABLE = "FEDCOUPLE_CACHE"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedcouple"
    return Path(os.environ.get(CACHE_VARIABLE) or default).absolute()
