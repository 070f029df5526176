"""Hashes of the code that a run's results depend on."""

import ast
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import fedcouple
from fedcouple import plugins

PACKAGE = Path(fedcouple.__file__).parent
_ONLY_READ_RESULTS = ("cli", "report", "studies")
_LIBRARIES = ("flwr", "torch", "torchvision", "numpy", "scipy", "scikit-learn")


def _hash(files: Iterable[Path], root: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(repr((file.relative_to(root).as_posix(), file.read_bytes())).encode())
    return digest.hexdigest()


@cache
def fedcouple_hash(package: Path = PACKAGE) -> str:
    """Of fedcouple's source, with the versions of the libraries that do its arithmetic."""
    files = [f for f in package.rglob("*.py") if f.relative_to(package).parts[0] not in _ONLY_READ_RESULTS]
    return " ".join([_hash(files, package), *map(importlib.metadata.version, _LIBRARIES)])


def _files_of(name: str, root: Path) -> list[Path]:
    """A top-level module or package in `root`."""
    return [file for file in (root / f"{name}.py", *(root / name).rglob("*.py")) if file.is_file()]


def _imported(file: Path) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except SyntaxError:  # then nothing has imported it
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


@cache
def plugin_hash(import_path: str) -> str:
    """Of a user's file with all that it imports from its own folder, or of an installed package."""
    module = import_path.rpartition(":")[0]
    if not module.endswith(".py"):
        plugins.load(import_path)
        top = sys.modules[name := module.partition(".")[0]]
        root = Path(next(iter(getattr(top, "__path__", [top.__file__ or "."])))).parent
        return _hash(_files_of(name, root), root)
    root, found, waiting = Path(module).parent, set[Path](), [Path(module)]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += [other for name in set(_imported(file)) for other in _files_of(name, root)]
    return _hash(found, root)
