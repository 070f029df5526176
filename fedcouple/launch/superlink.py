"""Submits this package's apps to a SuperLink on this machine, and follows the run."""

import re
from collections.abc import Mapping
from pathlib import Path

from flwr.common.serde import user_config_to_proto
from flwr.proto.control_pb2 import ListRunsRequest, StartRunRequest, StreamLogsRequest
from flwr.proto.federation_config_pb2 import SimulationConfig
from flwr.supercore.control import ControlHttpClient

from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import bypass_proxy
from fedcouple.launch.bundle import bundle

APPS = {"serverapp": "fedcouple.server.app:app", "clientapp": "fedcouple.client.app:app"}
UNEXPLAINED = "An error was encountered"  # all that a run's status says when Ray fails
# The first exception that Flower's engine logs, with its message. Those after it only pass it on.
ROOT_CAUSE = re.compile(r"An exception occurr?ed.*?Traceback [^\n]*\n(?: [^\n]*\n)+(.+?)\n\n", re.DOTALL)


class SuperLink:
    """The Control API of a SuperLink on loopback."""

    def __init__(self, port: int, root_certificate: Path | None = None) -> None:
        bypass_proxy("127.0.0.1")
        self.control = ControlHttpClient.from_server_address(
            server_address=f"127.0.0.1:{port}",
            insecure=root_certificate is None,
            root_certificates=root_certificate.read_bytes() if root_certificate else None,
            interceptors=[],
        )

    def start_run(
        self,
        run_config: Mapping[str, str],
        simulation: SimulationConfig | None = None,
        components: Mapping[str, str] = APPS,
    ) -> int:
        request = StartRunRequest(
            fab=bundle(components, dict.fromkeys(run_config, "")),
            override_config=user_config_to_proto(dict(run_config)),
            override_federation_config=simulation,
        )
        return int(self.control.StartRun(request).run_id)

    def has_finished(self, run_id: int) -> bool:
        """Whether the run has completed. Raises if it failed."""
        status = self.control.ListRuns(ListRunsRequest(run_id=run_id)).run_dict[run_id].status
        if status.status == "finished" and status.sub_status != "completed":
            cause = self._logged_cause(run_id) if UNEXPLAINED in status.details else status.details
            raise FedcoupleError(f"Flower's run {status.sub_status}: {cause}")
        return bool(status.status == "finished")

    def _logged_cause(self, run_id: int) -> str:
        log = "".join(part.log_output for part in self.control.StreamLogs(StreamLogsRequest(run_id=run_id)))
        found = ROOT_CAUSE.search(log)
        return f"the Ray engine stopped with {found[1][:1500]}" if found else f"its log ends:\n{log[-1500:]}"
