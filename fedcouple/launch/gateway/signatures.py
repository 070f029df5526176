"""Who signed a request. It is settled from the headers, before any of the body is read."""

import time
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Self

from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from starlette.exceptions import HTTPException

MAX_AGE = TIMESTAMP_TOLERANCE


@lru_cache(maxsize=4096)  # a client signs once for many requests
def _require_match(public_key: bytes, timestamp: str, signature: bytes) -> None:
    if not verify_signature(bytes_to_public_key(public_key), timestamp.encode(), signature):
        raise HTTPException(401, "the signature does not match the key")


@dataclass(frozen=True)
class Signature:
    timestamp: str
    public_key: bytes
    value: bytes
    signed_at: float

    @classmethod
    def read(cls, headers: Mapping[str, str]) -> Self:
        try:
            return cls(
                timestamp=headers[TIMESTAMP_HEADER],
                public_key=b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER], validate=True),
                value=b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER], validate=True),
                signed_at=datetime.fromisoformat(headers[TIMESTAMP_HEADER]).timestamp(),
            )
        except KeyError, ValueError, OverflowError:
            raise HTTPException(401, "the request is not signed") from None

    @property
    def age(self) -> float:
        return time.time() - self.signed_at

    def verify(self) -> None:
        _require_match(self.public_key, self.timestamp, self.value)
        if not -SYSTEM_TIME_TOLERANCE < self.age < MAX_AGE:
            direction = "behind" if self.age > 0 else "ahead of"
            raise HTTPException(400, f"the client's clock is {abs(self.age):.0f} s {direction} the server's")
