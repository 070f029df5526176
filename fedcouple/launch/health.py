"""A sign of life for a container's health check."""

import contextlib
import os
from pathlib import Path

HEALTH_VARIABLE = "FEDCOUPLE_HEALTH_FILE"


def mark_healthy() -> None:
    if path := os.environ.get(HEALTH_VARIABLE):
        with contextlib.suppress(OSError):  # the check then fails, which says enough
            Path(path).touch()
