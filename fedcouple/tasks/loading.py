"""Turns the `[data]` settings into a task."""

from pathlib import Path

from fedcouple.config import Data
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import public
from fedcouple.tasks.cache import cached
from fedcouple.tasks.task import Task


def load_task(data: Data) -> Task:
    if data.name not in public.NAMES:
        raise FedcoupleError(f"data.name must be one of {', '.join(public.NAMES)}")
    path = Path(data.path).expanduser().resolve() if data.path else None
    return cached(repr((data.name, path)), public.source_of(data.name, path))
