"""Arrays as Flower sends them (the .npy format), read without trusting them and without copying."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy

from fedcouple.errors import FedcoupleError

NUMPY_FORMAT = "numpy.ndarray"
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_name = lru_cache(str)  # NumPy works a dtype's name out anew each time


class MalformedError(Exception):
    """A reply cannot be used. The message says why."""


@lru_cache(maxsize=8192)
def _header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    buffer = io.BytesIO()
    npy.write_array_header_1_0(
        buffer, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue()


def encode(array: np.ndarray) -> bytes:
    return b"".join([_header(array.shape, array.dtype), np.ascontiguousarray(array).data])


def to_record(arrays: Mapping[str, np.ndarray]) -> ArrayRecord:
    return ArrayRecord(
        {name: Array(_name(a.dtype), a.shape, NUMPY_FORMAT, encode(a)) for name, a in arrays.items()}
    )


@contextmanager
def own_arrays() -> Iterator[None]:
    """Around reading the server's own model."""
    try:
        yield
    except (EOFError, TypeError, ValueError) as error:
        raise FedcoupleError(
            "The model is not made of NumPy arrays. The filter compares weights, so it cannot screen "
            "serialised trees, ciphertext or a compressed format."
        ) from error


def from_record(record: ArrayRecord) -> dict[str, np.ndarray]:
    with own_arrays():
        return {name: _values(array) for name, array in record.items()}


def _values(array: Array) -> np.ndarray:
    """`array.numpy()`, without parsing a header that is as expected."""
    if array.stype == NUMPY_FORMAT and array.dtype == "float32":
        header = _header(shape := tuple(array.shape), np.dtype(np.float32))
        if array.data.startswith(header):
            return np.frombuffer(array.data, np.float32, -1, len(header)).reshape(shape).copy()
    return array.numpy()


def decode(name: str, data: bytes) -> np.ndarray:
    """An array of any shape. Only as much is allocated as was sent."""
    stream = io.BytesIO(data)
    try:
        shape, fortran_order, dtype = _HEADER_READERS[npy.read_magic(stream)](stream)
    except Exception:  # NumPy's header parser fails in many ways
        raise MalformedError(f"array {name[:80]!r} cannot be decoded") from None
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise MalformedError(f"array {name[:80]!r} has dtype {dtype!s:.60}, not a real number's")
    sent, expected = len(data) - stream.tell(), math.prod(shape) * dtype.itemsize
    try:
        values = np.frombuffer(data, dtype, -1, stream.tell()).astype(dtype.newbyteorder("="), copy=False)
        if sent == expected:
            return values.reshape(shape, order="F" if fortran_order else "C")
    except TypeError, ValueError:
        pass
    raise MalformedError(
        f"array {name[:80]!r} has shape {shape!s:.60} and {sent} bytes, not {expected!s:.20}"
    )


class Decoder:
    """Reads one of the model's arrays from replies, without parsing where they are as expected."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self._usual_header = _header(shape, dtype)
        self._payload = math.prod(shape) * dtype.itemsize

    def flat(self, data: bytes, *, cast: bool = False) -> np.ndarray:
        """With `cast`, another width of the same kind of number is converted."""
        start = len(self._usual_header)
        if len(data) == start + self._payload and data.startswith(self._usual_header):
            return np.frombuffer(data, self.dtype, -1, start)
        values = decode(self.name, data)
        if values.shape != self.shape:
            raise MalformedError(f"array {self.name!r} has shape {values.shape!s:.60}, not {self.shape}")
        if values.dtype != self.dtype and not cast:
            raise MalformedError(f"array {self.name!r} has dtype {values.dtype}, not {self.dtype}")
        with np.errstate(over="ignore"):
            return values.astype(self.dtype, copy=False).ravel()
