"""Files that are replaced whole or not at all, and nested state as safetensors with JSON."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedcouple.errors import FedcoupleError

_ARRAY = "$array"
_TREE = "$tree"
_CHECKSUM = "crc32"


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
        raise FedcoupleError(f"Cannot write {path}: {error.strerror}.") from error


def share(source: Path, target: Path) -> None:
    """Give a file a second name. That is safe because files here are replaced, never changed."""
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        write_atomically(target, source.read_bytes())


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=str)
    write_atomically(path, (text + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FedcoupleError(f"Cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise FedcoupleError(f"Cannot read {path}: it does not hold a JSON object.")
    return value


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """safetensors checks a file's length but not its content, and zeroed blocks read as valid numbers."""
    total = 0
    for key in sorted(arrays):
        total = zlib.crc32(arrays[key].data, total)
    return str(total)


def pack(tree: Any) -> bytes:
    """Any nesting of JSON values and arrays, as the content of a safetensors file."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[key := str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY: key}

    # Stored as a tensor, since safetensors limits the size of its header.
    arrays[_TREE] = np.frombuffer(json.dumps(tree, default=set_aside).encode(), np.uint8)
    return save(arrays, {_CHECKSUM: _checksum(arrays)})


def tree_of(arrays: Mapping[str, np.ndarray]) -> Any:
    """What was packed, from the tensors of the safetensors file."""

    def put_back(node: dict[str, Any]) -> Any:
        return arrays[node[_ARRAY]] if node.keys() == {_ARRAY} else node

    return json.loads(arrays[_TREE].tobytes(), object_hook=put_back)


def unpack(path: Path) -> Any:
    try:
        with safe_open(path, framework="numpy") as file:
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            expected = (file.metadata() or {}).get(_CHECKSUM)  # version 0.2 wrote none
        if expected not in (None, _checksum(arrays)):
            raise ValueError("its content does not match its checksum")
        return tree_of(arrays)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise FedcoupleError(f"Cannot read {path}: {error}") from error
