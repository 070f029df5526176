"""A user's own data: class folders, an .npz file, a CSV file or a function."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fedcouple import plugins
from fedcouple.config import ONE_LABEL, Data
from fedcouple.errors import FedcoupleError
from fedcouple.tasks import arrays, images
from fedcouple.tasks.holdout import hold_out
from fedcouple.tasks.task import Examples, Schema, Task, counted, listed, moments, standardised

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_LAYOUTS = "a folder of class folders (CLASS/IMAGE), an .npz file or a CSV file"


class Part(Protocol):
    """Labelled data in any format. It can define a task, or be read for a task that is defined elsewhere."""

    @property
    def notes(self) -> list[str]: ...

    def schema(self) -> Schema: ...

    def examples(self, schema: Schema) -> Examples: ...


def files_under(path: Path | None) -> Sequence[str | Path]:
    """The files whose change makes a decoded copy stale."""
    if path is None or not path.is_dir():
        return [path] if path else []
    return [file for folder in images.split_folders(path) for file in images.ClassFolders(folder).files]


def read_task(data: Data, path: Path | None, test_path: Path | None) -> Task:
    first, *rest = _parts(data, path)
    if test_path:
        rest = list(_parts(data, test_path))
    schema = _with_task(first.schema(), data)
    if isinstance(first, images.ClassFolders) and schema.bits:  # the brightest pixel may be in a test image
        schema = replace(schema, bits=max(getattr(part, "bits", 0) for part in (first, *rest)))
    examples = first.examples(schema)
    train, test = (examples, rest[-1].examples(schema)) if rest else hold_out(examples)
    if data.inputs == "standardised":
        schema = standardised(schema, train.inputs)
    if (data.task, data.targets) == ("regression", "standardised"):
        offset, scale = moments(train.labels)
        schema = replace(schema, target_offset=offset, target_scale=scale)
    return Task(schema, train, test, tuple(note for part in (first, *rest[-1:]) for note in part.notes))


def _with_task(schema: Schema, data: Data) -> Schema:
    count = len(schema.classes)
    if (data.task == "binary" and count != 2) or (data.task == "multi-label" and count < 2):
        found = f"{counted(count, 'label')}: {listed(schema.classes, 12)}"
        raise FedcoupleError(f'data.task is "{data.task}", but the data has {found}')
    if data.inputs != "standardised":  # the model is to see the very numbers
        schema = replace(schema, origin=(0.0,))
    return replace(schema, task=data.task, integers=data.inputs == "integers")


def read_site(data: Data, path: Path | None, schema: Schema, crop: images.Crop | None = None) -> Task:
    """A task without test examples."""
    label = (data.label or schema.label) if schema.has_one_label else list(schema.classes)
    inputs = "integers" if schema.integers else "standardised"
    part = _parts(data.model_copy(update={"task": schema.task, "inputs": inputs, "label": label}), path)[0]
    examples = part.examples(schema, crop) if isinstance(part, images.ClassFolders) else part.examples(schema)
    return Task(schema, examples, examples.take(slice(0)), tuple(part.notes))


def _parts(data: Data, path: Path | None) -> Sequence[Part]:
    """The training data, then the test data if it comes with it."""
    if plugins.is_import_path(data.name):
        return arrays.call(data, path)
    if path is None:
        raise FedcoupleError(f"set data.path to {_LAYOUTS}, or data.name to a public data set")
    if path.suffix.lower() == ".npz" and not path.is_dir():
        return arrays.read_npz(path, data)
    if data.inputs == "integers" or (path.is_dir() and data.task not in ONE_LABEL):
        setting = 'inputs = "integers"' if data.inputs == "integers" else f'task = "{data.task}"'
        raise FedcoupleError(f"{path}: with data.{setting}, give the data as an .npz file or a function")
    if path.is_dir():
        parts = [images.ClassFolders(folder) for folder in images.split_folders(path)]
        for part in parts:
            if not part.by_class:
                raise FedcoupleError(f"{part.where} has no subfolder with images; expected {_LAYOUTS}")
        return parts
    if path.suffix.lower() in TABLE_SUFFIXES:
        from fedcouple.tasks.tables import Table  # pandas is slow to import

        return [Table(path, data)]
    raise FedcoupleError(f"{path}: cannot read this kind of file; unpack or export it as {_LAYOUTS}")
