from pathlib import Path

import pytest

from fedcouple.runs.folder import RunFolder
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import prepare
from tests.in_process import run_all

CONFIG = Path(__file__).parents[2] / "examples" / "lora" / "config.toml"


def test_only_the_adapters_and_the_classifier_travel_and_they_learn(tmp_path):
    pytest.importorskip("peft", reason='needs the extra "lora"')
    small = ["federation.rounds=3", "federation.per-round=2", "federation.evaluate-from=3"]
    run_all([prepare(checked_config(str(CONFIG), small), tmp_path)])
    folder = RunFolder(tmp_path)
    model = folder.checkpoint().model
    # Two rank-4 pairs in each of six layers of width 384, and five classes.
    assert sum(values.size for values in model.values()) == 6 * 2 * 2 * 4 * 384 + 5 * 385
    assert all(values.any() for name, values in model.items() if "lora_B" in name)  # they start at zero
    assert folder.summary()["accuracy"] > 0.5
