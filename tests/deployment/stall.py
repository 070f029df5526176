"""An "attack" that only holds up training, for as long as the file `stall` is in the working folder."""

import time
from pathlib import Path

from fedcouple.client.attacks import Attack


class Stall(Attack):
    def poison_data(self, examples, rng):
        while Path("stall").exists():
            Path("stalled").touch()
            time.sleep(0.05)
        return examples
