"""Arrays as Flower sends them (the .npy format), read without trusting them and without copying."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy

NUMPY_FORMAT = "numpy.ndarray"
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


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
        {name: Array(str(a.dtype), a.shape, NUMPY_FORMAT, encode(a)) for name, a in arrays.items()}
    )


class Decoder:
    """Reads one of the model's arrays from replies."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self._usual_header = _header(shape, dtype)
        self._payload = math.prod(shape) * dtype.itemsize

    def flat(self, data: bytes) -> np.ndarray:
        start = len(self._usual_header)
        if len(data) == start + self._payload and data.startswith(self._usual_header):
            return np.frombuffer(data, self.dtype, -1, start)
        stream = io.BytesIO(data)
        try:
            shape, fortran_order, dtype = _HEADER_READERS[npy.read_magic(stream)](stream)
        except Exception:  # NumPy's header parser fails in many ways
            raise MalformedError(f"array {self.name!r} cannot be decoded") from None
        if shape != self.shape:
            raise MalformedError(f"array {self.name!r} has shape {shape!s:.60}, not {self.shape}")
        if dtype.newbyteorder("=") != self.dtype:
            raise MalformedError(f"array {self.name!r} has dtype {dtype!s:.60}, not {self.dtype}")
        if len(data) - stream.tell() != self._payload:
            raise MalformedError(
                f"array {self.name!r} has {len(data) - stream.tell()} bytes, not {self._payload}"
            )
        values = np.frombuffer(data, dtype, -1, stream.tell()).astype(self.dtype, copy=False)
        return values.reshape(shape, order="F" if fortran_order else "C").ravel()
