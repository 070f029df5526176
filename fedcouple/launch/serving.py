"""What `fedcouple server` is told, whether it runs the built-in task or an app."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import ServerCredentials
from fedcouple.launch.gateway.service import new_id
from fedcouple.launch.operation import deciding
from fedcouple.launch.operation.alerts import Receiver
from fedcouple.runs.decisions import record_decisions
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.resume import check_start


@dataclass
class Deployment:
    """It is checked as it is made, before any run folder is."""

    credentials: ServerCredentials
    address: Address
    listener: socket.socket
    out: Path | None = None
    resume: bool = False
    origin: Path | None = None
    origin_round: int | None = None
    exclude: Sequence[str] = ()
    max_reply_mb: int | None = None
    receivers: list[Receiver] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not (enrolled := self.credentials.enrolled()):
            raise FedcoupleError(
                f"No client is enrolled in {self.credentials.folder}. Use `fedcouple enrol`."
            )
        deciding.require_known(self.exclude, enrolled | self.credentials.revoked())
        check_start(self.resume, self.origin, self.origin_round)
        if self.resume and self.out is None:
            raise FedcoupleError("--resume needs --out: the folder of the run to continue.")
        path = self.out if self.resume else self.origin
        self.earlier = RunFolder(path) if path else None  # the run that this one goes on from
        self.series_id, self._kept = new_id(), []
        if self.earlier and self.resume:
            self.series_id = self.earlier.about.get("server", {}).get("series_id", self.series_id)
        elif self.earlier:
            deciding.require_deployment(self.earlier)
            self._kept = deciding.decisions_to_keep(self.earlier)

    @property
    def max_reply_bytes(self) -> int | None:
        return self.max_reply_mb and self.max_reply_mb << 20

    def record_in(self, folder: RunFolder, **of_app: Any) -> None:
        """Write down what the run starts with, and what the command for a roll-back needs."""
        if self.earlier and self.origin:
            record_decisions(folder, self._kept)
            deciding.keep_privacy_charges(self.earlier, folder)
        deciding.exclude(folder, self.exclude)
        server = {"credentials": str(self.credentials.folder), "listen": str(self.address)}
        folder.describe(
            server=server | {"series_id": self.series_id, "max_reply_mb": self.max_reply_mb} | of_app
        )
