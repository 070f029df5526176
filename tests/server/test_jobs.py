import json
import stat
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error, Message
from safetensors.numpy import load_file
from sklearn.metrics import f1_score, recall_score

from fedcouple.client.app import train
from fedcouple.errors import FedcoupleError
from fedcouple.runs.folder import RunFolder
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import prepare
from fedcouple.tasks.loading import shared_task
from tests.in_process import model_bytes, run_all, run_digits, run_whole, without_times
from tests.support import round_of

SHORT = ("federation.rounds=12", "attack.start=7")


@pytest.mark.parametrize("strategy", ["coupling-filter", "dp-fedavg", "smaller-cluster"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, strategy):
    overrides = (*SHORT, f"strategy.name={strategy}")
    if strategy == "dp-fedavg":
        overrides += ("strategy.noise-multiplier=0.5", "strategy.clipping-norm=0.1")
    whole = run_digits(tmp_path / "whole", *overrides)
    broken = run_digits(tmp_path / "broken", *overrides, "federation.rounds=9")
    # As a kill between a round's line and its checkpoint leaves it.
    broken.file_of("checkpoints", 9).unlink()
    with (broken.path / "rounds.jsonl").open("a") as file:
        file.write('{"round": 10, "sec')
    resumed = run_digits(broken.path, *overrides, resume=True)
    assert model_bytes(resumed) == model_bytes(whole)
    assert without_times(resumed.rounds()) == without_times(whole.rounds())
    assert resumed.summary() == whole.summary()


def test_a_run_from_a_clean_one_equals_a_whole_run_and_scores_only_its_own_rounds(tmp_path):
    whole = run_digits(tmp_path / "whole", *SHORT)
    clean = run_digits(tmp_path / "clean", "federation.rounds=8", "attack.malicious=0")
    fork = run_digits(tmp_path / "fork", *SHORT, origin=clean.path, origin_round=6)
    assert model_bytes(fork) == model_bytes(whole)
    assert [line["round"] for line in fork.own_rounds()] == list(range(7, 13))
    found = fork.summary()["detection"]
    assert found["poisoned_updates"] + found["honest_updates"] == 60


def test_the_summary_scores_the_saved_model(tmp_path):
    run = run_digits(tmp_path, "federation.rounds=2")
    task, weights = shared_task(checked_config("digits").data), load_file(tmp_path / "model.safetensors")
    hidden = np.maximum(task.schema.features(task.test.inputs) @ weights["0.weight"].T + weights["0.bias"], 0)
    predictions = (hidden @ weights["2.weight"].T + weights["2.bias"]).argmax(axis=1)
    summary = run.summary()
    assert summary["accuracy"] == pytest.approx(np.mean(predictions == task.test.labels), abs=1e-5)
    assert summary["recall"] == pytest.approx(
        recall_score(task.test.labels, predictions, average=None), abs=1e-5
    )
    assert summary["f1"] == pytest.approx(f1_score(task.test.labels, predictions, average=None), abs=1e-5)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_a_run_is_never_overwritten_or_resumed_under_other_settings(tmp_path):
    run = run_digits(tmp_path, "federation.rounds=2")
    before = model_bytes(run), run.summary()
    with pytest.raises(FedcoupleError, match="already exists"):
        run_digits(tmp_path, "federation.rounds=2")
    with pytest.raises(FedcoupleError, match="seed: the run has 0, not 1"):
        run_digits(tmp_path, "seed=1", resume=True)
    assert (model_bytes(run), run.summary()) == before


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(FedcoupleError, match="run format 2"):
        RunFolder(tmp_path)


def test_old_checkpoints_are_thinned_to_the_budget(tmp_path):
    run = run_digits(tmp_path, "federation.rounds=25", "strategy.name=fedavg", "engine.history-megabytes=2")
    kept = run.numbers_of("checkpoints")
    assert sum(run.file_of("checkpoints", number).stat().st_size for number in kept) <= 2**21
    assert kept[0] < 15
    assert kept[-1] == 25


def test_a_run_fails_with_the_cause_when_every_client_does(tmp_path):
    def answer(instruction):
        failing = round_of(instruction) == 3
        return (
            Message(Error(2, "out of memory"), reply_to=instruction) if failing else train(instruction, None)
        )

    with pytest.raises(FedcoupleError):
        run_all([prepare(checked_config("digits"), tmp_path)], answer)
    assert RunFolder(tmp_path).summary()["error"] == "Every client failed in round 3: out of memory"
    assert RunFolder(tmp_path).checkpoint().round == 2


def test_the_deadline_holds_for_clients_in_the_servers_process(tmp_path):
    (tmp_path / "sleepy.py").write_text(
        "import time\n"
        "from fedcouple.client.attacks import Attack\n"
        "class Sleepy(Attack):\n"
        "    def poison_data(self, examples, rng):\n"
        "        time.sleep(0.5)\n"
        "        return examples\n"
    )
    sleepy = (f"attack.name={tmp_path}/sleepy.py:Sleepy", "attack.malicious=1", "attack.start=1")
    run = run_whole(tmp_path / "run", *sleepy, "federation.per-round=1", "federation.deadline=0.05")
    assert run.summary()["error"] == "Every client failed in round 1: no reply before federation.deadline"


def test_a_flower_strategy_by_import_path_does_the_aggregating(tmp_path):
    theirs = run_digits(
        tmp_path / "a", "federation.rounds=3", "strategy.name=flwr.serverapp.strategy:FedMedian"
    )
    ours = run_digits(tmp_path / "b", "federation.rounds=3", "strategy.name=median")
    for name, values in ours.checkpoint().model.items():
        np.testing.assert_allclose(theirs.checkpoint().model[name], values, atol=1e-5)


def test_own_data_model_and_attack_by_import_path(tmp_path):
    (tmp_path / "lazy.py").write_text(
        "from fedcouple.client.attacks import Attack\n"
        "class Lazy(Attack):\n"
        "    def poison_update(self, update, rng):\n"
        "        return {name: 0 * values for name, values in update.items()}\n"
    )
    example = Path(__file__).parents[2] / "examples" / "own-task" / "config.toml"
    overrides = [
        f"attack.name={tmp_path}/lazy.py:Lazy",
        "attack.malicious=1",
        "attack.start=3",
        "federation.rounds=4",
    ]
    run_all([prepare(checked_config(str(example), overrides), tmp_path / "run")])
    norms = [evidence.norms.max() for _, evidence in RunFolder(tmp_path / "run").evidence()]
    assert [norm > 0 for norm in norms] == [True, True, False, False]
