"""How a client asks after the run and itself, within the Fleet API: `get-run` for a run id that none has.

The answer names the app. Its `RunStatus` has the run's status, and the client's presence as `sub_status`.
"""

from enum import StrEnum

CURRENT_RUN = 0
BUILT_IN = "fedcouple/fedcouple"  # the id of this package as a Flower app


class Presence(StrEnum):
    ABSENT = "absent"
    IDLE = "idle"  # a process with this key is waiting for work
    BUSY = "busy"
