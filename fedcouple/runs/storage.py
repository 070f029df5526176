"""Files that are replaced whole or not at all, and nested state as safetensors with JSON."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedcouple.errors import FedcoupleError

_ARRAY = "$array"
_TREE = "$tree"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise FedcoupleError(f"Cannot write {path}: {error.strerror}. Earlier rounds are intact.") from error


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FedcoupleError(f"Cannot read {path}: {error}") from error


def pack(tree: Any) -> bytes:
    """Any nesting of JSON values and arrays, as the content of a safetensors file."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[key := str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY: key}

    # Stored as a tensor, since safetensors limits the size of its header.
    skeleton = np.frombuffer(json.dumps(tree, default=set_aside).encode(), np.uint8)
    return save({**arrays, _TREE: skeleton})


def unpack(path: Path) -> Any:
    try:
        with safe_open(path, framework="numpy") as file:

            def put_back(node: dict[str, Any]) -> Any:
                return file.get_tensor(node[_ARRAY]) if node.keys() == {_ARRAY} else node

            return json.loads(file.get_tensor(_TREE).tobytes(), object_hook=put_back)
    except (OSError, SafetensorError) as error:
        raise FedcoupleError(f"Cannot read {path}: {error}") from error
