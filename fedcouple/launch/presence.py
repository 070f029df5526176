"""How a client asks after the run and itself, within the Fleet API: `get-run` for a run id that none has.

The answer's `RunStatus` holds the run's status, the client's presence as `sub_status`, and its node id as
`details`. A new node id means that the server has restarted.
"""

from enum import StrEnum

CURRENT_RUN = 0


class Presence(StrEnum):
    ABSENT = "absent"
    IDLE = "idle"  # a SuperNode with this key is waiting for work
    BUSY = "busy"
