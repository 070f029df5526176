"""HOST:PORT, as the commands take it."""

import os
import socket
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from fedcouple.errors import FedcoupleError


def bypass_proxy(*hosts: str) -> None:
    """Flower's HTTP clients obey `https_proxy`, even on loopback. Downloads of data sets still should."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = ",".join(filter(None, [listed, *hosts]))


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port and parts.netloc == text and parts.username is None:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise FedcoupleError(f"{text!r} is not HOST:PORT, as in example.org:9092 or [::1]:9092.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(self, family=socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        except OSError as error:
            raise FedcoupleError(f"Cannot listen on {self}: {error.strerror}") from error
