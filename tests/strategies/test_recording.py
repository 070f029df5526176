import subprocess
import sys

import numpy as np
import pytest
from flwr.app import MetricRecord
from safetensors.numpy import load_file

from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import CouplingFilter
from tests.support import LocalGrid, arrays_in, honest, play_round, record_of, small_model


def start(strategy, rounds, evaluate=None):
    return strategy.start(LocalGrid(honest), record_of(small_model()), rounds, evaluate_fn=evaluate)


def test_records_each_round_with_its_own_scores_and_the_final_model(tmp_path):
    def evaluate(number, _):
        return MetricRecord({"eval_acc": number / 10, "recall": [number / 10, float("nan")]})

    result = start(CouplingFilter(run_folder=tmp_path, class_names="abcd"), 3, evaluate)
    folder = RunFolder(tmp_path)
    assert [(line["accuracy"], line["recall"]) for line in folder.rounds()] == [
        (score, [score, None]) for score in (0.1, 0.2, 0.3)
    ]
    assert (folder.summary()["status"], folder.about["classes"]) == ("completed", list("abcd"))
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), arrays_in(result.arrays))
    assert tmp_path.stat().st_mode & 0o077 == 0


def test_a_round_by_direct_calls_is_on_disk_at_once(tmp_path):
    play_round(CouplingFilter(run_folder=tmp_path), small_model())
    assert [len(evidence.clients) for _, evidence in RunFolder(tmp_path).evidence()] == [10]


def test_a_second_start_counts_on(tmp_path):
    strategy = CouplingFilter(run_folder=tmp_path)
    start(strategy, 2)
    start(strategy, 2)
    folder = RunFolder(tmp_path)
    assert [line["round"] for line in folder.rounds()] == folder.numbers_of("evidence") == [1, 2, 3, 4]


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FedcoupleError, match="not an empty folder"):
        CouplingFilter(run_folder=tmp_path)


def test_the_strategies_load_neither_torch_nor_ray():
    code = "import sys, fedcouple.strategies, fedcouple.strategies.legacy; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"flwr", "torch", "ray"} & set(loaded.split()) == {"flwr"}
