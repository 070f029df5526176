"""All that a server does for its operator while a run is under way."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fedcouple.errors import FedcoupleError
from fedcouple.launch.gateway.hub import Hub
from fedcouple.launch.health import mark_healthy
from fedcouple.launch.operation.alerts import Alerts, Receiver
from fedcouple.launch.operation.live_report import LiveReport
from fedcouple.launch.operation.oversight import Oversight
from fedcouple.launch.operation.status import LIVE_FILE
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import write_json

TICK_SECONDS = 0.5


@contextlib.contextmanager
def monitored(
    folder: RunFolder, hub: Hub, receivers: list[Receiver], on_tick: Callable[[], None] = lambda: None
) -> Iterator[Oversight]:
    stop, published = threading.Event(), dict[str, Any]()

    def publish() -> None:
        enrolled, present, busy = hub.attendance()
        live = {"enrolled": enrolled, "connected": list(present), "working": sorted(busy)}
        if live != published:
            write_json(folder.path / LIVE_FILE, live, None)
            published.update(live)

    def watch() -> None:
        while not stop.wait(TICK_SECONDS):
            for duty in (mark_healthy, oversight.refresh, publish, report.tick, on_tick):
                try:
                    duty()
                except (FedcoupleError, OSError) as error:  # the rounds find out whether it is fatal
                    hub.say_once(str(error))

    with (
        contextlib.closing(Alerts(folder.path, receivers, hub.say)) as alerts,
        contextlib.closing(LiveReport(folder.path, hub.say_once)) as report,
    ):
        oversight = Oversight(folder, hub, alerts, hub.say)
        publish()
        thread = threading.Thread(target=watch, name="monitor", daemon=True)
        thread.start()
        try:
            yield oversight
        except Exception as error:
            alerts.send("failed", str(error))
            raise
        finally:
            stop.set()
            thread.join()
