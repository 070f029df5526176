"""Loads a user's own model, data, attack or strategy from an import path."""

import importlib
import sys
from pathlib import Path
from typing import Any

from fedcouple.errors import FedcoupleError


def is_import_path(name: str) -> bool:
    return ":" in name


def anchored(name: str, folder: Path) -> str:
    """Make a reference to a module in `folder` absolute, since workers start in other folders."""
    module, _, attribute = name.rpartition(":")
    file = folder / (module if module.endswith(".py") else f"{module}.py")
    return f"{file.resolve()}:{attribute}" if module and file.is_file() else name


def load(name: str) -> Any:
    """The object at `package.module:attribute` or `path/to/file.py:attribute`."""
    module, _, attribute = name.rpartition(":")
    if module.endswith(".py"):
        file = Path(module)
        if str(file.parent) not in sys.path:
            sys.path.insert(0, str(file.parent))
        module = file.stem
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise FedcoupleError(f"cannot load {name}: {type(error).__name__}: {error}") from error
