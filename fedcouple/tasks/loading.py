"""Turns the `[data]` settings into examples."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

from fedcouple import plugins
from fedcouple.config import Data
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import own, public
from fedcouple.tasks.cache import Source, cached
from fedcouple.tasks.task import Examples, Schema, Task, visible

OWN_FILES = "files"
_PARTITION_SETTINGS = {
    "partition",
    "concentration",
    "missing_classes",
    "missing_share",
    "size_spread",
    "examples_per_client",
}

_log = logging.getLogger(__name__)


def load_task(data: Data) -> Task:
    """The schema with the training and test examples. Nothing here depends on the run's seed."""
    with _file_errors():
        path, test_path = _resolved(data.path), _resolved(data.test_path)
        if plugins.is_import_path(data.name):  # not cached: nothing tells us when its result changes
            return own.read_task(data, path, test_path)
        if _is_public(data):
            if test_path:
                raise FedcoupleError(f"{data.name} has its own test set and takes no data.test-path")
            if (data.task, data.inputs) != ("multi-class", "standardised"):
                raise FedcoupleError(f"{data.name} is multi-class, and takes no data.task or data.inputs")
            source = public.source_of(data.name, path)
        else:
            files = [*own.files_under(path), *own.files_under(test_path)]
            source = Source(files, lambda: own.read_task(data, path, test_path))
        return cached(_identity(data, path, test_path), source)


def load_site(data: Data, schema: Schema) -> Examples:
    """A deployed client's examples, with the class indices and the columns of the server's schema."""
    with _file_errors():
        path = _resolved(data.path)
        if plugins.is_import_path(data.name):
            return own.read_site(data, path, schema).train
        if _is_public(data) and (path is None or public.has_originals(data.name, path)):
            return public.relabelled(load_task(data), schema, data.name)
        decode = partial(own.read_site, data, path, schema, public.CROPS.get(data.name))
        return _shown(cached(_identity(data, path, schema), Source(own.files_under(path), decode))).train


def _shown(task: Task) -> Task:
    if task.notes:  # a warning, since that reaches the terminal without any set-up
        _log.warning("\n".join(map(visible, task.notes)))
    return task


def _is_public(data: Data) -> bool:
    if data.name not in (OWN_FILES, *public.NAMES):
        raise FedcoupleError(
            f"data.name must be {', '.join(public.NAMES)}, {OWN_FILES} (with data.path) "
            f"or an import path such as task.py:data, not {data.name!r}"
        )
    return data.name != OWN_FILES


def _resolved(path: str | None) -> Path | None:
    return Path(path).expanduser().resolve() if path else None


def _identity(data: Data, *others: object) -> str:
    return repr((data.model_dump(exclude={"path", "test_path", *_PARTITION_SETTINGS}), *others))


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedcoupleError(f"cannot read the data (see data.path and data.test-path): {error}") from error


def shared_task(data: Data) -> Task:
    """`load_task`, done once in a process however many parts of a run ask. Shows how a table was read."""
    return _load_once(data.model_dump_json(by_alias=True, exclude=_PARTITION_SETTINGS))


@lru_cache(maxsize=8)
def _load_once(settings: str) -> Task:
    return _shown(load_task(Data.model_validate_json(settings)))
