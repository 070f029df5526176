import pickle
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAdam
from safetensors.numpy import load_file

from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import CouplingFilter, DPFedAvg
from tests.support import (
    LocalGrid,
    arrays_in,
    assert_same_model,
    honest,
    model_in,
    play_round,
    record_of,
    seat_of,
    small_model,
)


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


def test_a_new_strategy_resumes_the_run_with_its_model_evidence_and_bans(tmp_path):
    unbroken, broken = CouplingFilter(seed=0), CouplingFilter(seed=0, run_folder=tmp_path)
    for strategy in (unbroken, broken):
        strategy.pipeline.screen.banned["101"] = "a flip"
        reached = start(strategy, 3).arrays
    unbroken.start(LocalGrid(honest), reached, 2)

    resumed, grid = CouplingFilter(seed=0, run_folder=tmp_path), LocalGrid(honest)
    assert (resumed.banned, resumed.rounds_done) == ({"101": "a flip"}, 3)
    resumed.start(grid, record_of(small_model(seed=1)), 2)
    assert 0 not in map(seat_of, grid.sent)
    assert_same_model(resumed.model, unbroken.model)
    assert resumed.last_round.coupling == unbroken.last_round.coupling
    assert [line["round"] for line in RunFolder(tmp_path).rounds()] == [1, 2, 3, 4, 5]


def test_a_resumed_run_can_go_back_to_a_checkpoint_but_not_take_another_model(tmp_path):
    start(CouplingFilter(run_folder=tmp_path), 3)
    earlier, grid = RunFolder(tmp_path).checkpoint(1).model, LocalGrid(honest)
    CouplingFilter(run_folder=tmp_path).start(grid, record_of(earlier), 1)
    assert_same_model(model_in(grid.sent[0]), earlier)
    with pytest.raises(FedcoupleError, match="another model"):
        CouplingFilter(run_folder=tmp_path).start(grid, record_of(small_model(classes=5)), 1)


def test_a_run_of_the_command_is_not_resumed(tmp_path):
    RunFolder.create(tmp_path, {"seed": 0, "strategy": {"name": "fedavg"}})
    with pytest.raises(FedcoupleError, match="run of the fedcouple command"):
        CouplingFilter(run_folder=tmp_path)


def test_a_strategy_pickled_in_the_middle_of_a_run_goes_on_as_it_would_have(tmp_path):
    strategy, saved = CouplingFilter(aggregator=FedAdam(eta=0.01), run_folder=tmp_path), []
    reached = start(strategy, 2, lambda *_: saved.append(pickle.dumps(strategy))).arrays
    expected = arrays_in(strategy.start(LocalGrid(honest), reached, 1).arrays)
    found = arrays_in(pickle.loads(saved[-1]).start(LocalGrid(honest), reached, 1).arrays)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)
    assert [line["round"] for line in RunFolder(tmp_path).rounds()] == [1, 2, 3, 4]


def test_no_epsilon_is_recorded_or_reported_where_clients_evaluate(tmp_path):
    result = start(DPFedAvg(1.0, 0.1, fraction_evaluate=1.0, run_folder=tmp_path), 1)
    folder = RunFolder(tmp_path)
    assert "epsilon" not in result.train_metrics_clientapp[1]
    assert folder.rounds()[0]["privacy"]["epsilon"] is folder.summary()["privacy"]["epsilon"] is None
    assert "evaluation" in folder.checkpoint().defence["privacy"]["void_because"]


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FedcoupleError, match="not an empty folder"):
        CouplingFilter(run_folder=tmp_path)


def test_the_strategies_load_neither_torch_nor_ray():
    code = "import sys, fedcouple.strategies, fedcouple.strategies.legacy; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"flwr", "torch", "ray"} & set(loaded.split()) == {"flwr"}
