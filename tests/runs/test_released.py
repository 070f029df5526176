"""Run folders exactly as released versions wrote them, apart from the path of a table."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedcouple.defence.privacy import Privacy
from fedcouple.errors import FedcoupleError
from fedcouple.report.audit import audit
from fedcouple.report.page import write_report
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.gaps import find_gaps
from fedcouple.runs.writer import mark
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import prepare
from tests.in_process import run_all
from tests.runs.deployed import run_deployed

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def released(tmp_path):
    return lambda name: shutil.copytree(RELEASED / name, tmp_path / "run")


def epsilon_after(rounds, noise_multiplier):
    privacy = Privacy(noise_multiplier=noise_multiplier, clipping_norm=1.0)
    privacy.charge(seeded=False, rounds=rounds)
    return privacy.guarantee().epsilon


@pytest.mark.parametrize("path", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
def test_a_released_run_opens_whole(path):
    run = RunFolder(path)
    assert find_gaps(run) == []
    assert run.checkpoint().round == run.summary()["rounds"] == run.settings()["federation"]["rounds"]


def test_a_run_one_round_into_an_attack_resumes_with_its_evidence_and_can_be_audited(released):
    path = released("0.1.0")
    config = checked_config(str(path / "config.toml"), ["federation.rounds=10"])
    run_all([prepare(config, path, resume=True)])

    run = RunFolder(path)
    attackers = run.about["truth"]["malicious"]
    assert run.rounds()[:6] == RunFolder(RELEASED / "0.1.0").rounds()
    later = [update for line in run.rounds()[6:] for update in line["updates"]]
    assert {update["poisoned"] for update in later if not update["weight"]} == {True}
    assert all(update["weight"] == 0 for update in later if update["poisoned"])
    assert audit(run).clients == attackers
    assert "relabelled class 1 as class 9 from round 6" in write_report([path], None).read_text("utf-8")


@pytest.mark.parametrize("by_its_own_settings", [True, False])
def test_a_run_with_the_former_privacy_defaults_resumes_with_them(released, by_its_own_settings):
    path = released("0.2.0-dp-defaults")
    if by_its_own_settings:
        config = checked_config(str(path / "config.toml"), ["federation.rounds=3"])
    else:
        first = [
            "federation.clients=3",
            "federation.per-round=3",
            "attack.malicious=0",
            "strategy.name=dp-fedavg",
        ]
        for _ in range(2):  # the first resume writes the values into the folder
            config = checked_config("digits", [*first, "federation.rounds=3"], resumed=path)
            prepare(config, path, resume=True)
    run_all([prepare(config, path, resume=True)])
    run = RunFolder(path)
    assert run.settings()["strategy"] == {"name": "dp-fedavg", "noise-multiplier": 0.5, "clipping-norm": 0.1}
    assert run.summary()["privacy"]["epsilon"] == epsilon_after(3, 0.5)


@pytest.mark.parametrize(("status", "charged"), [("completed", 3), ("running", 4)])
def test_a_deployment_resumes_only_as_one_and_pays_for_a_model_it_may_have_sent(released, status, charged):
    path = released("0.2.0-deployment")
    mark(RunFolder(path), status)
    config = checked_config(str(path / "config.toml"), ["federation.rounds=3"])
    with pytest.raises(FedcoupleError, match="holds a deployment's run"):
        prepare(config, path, resume=True)
    run_deployed(prepare(config, path, resume=True, simulated=False))
    assert RunFolder(path).summary()["privacy"]["epsilon"] == epsilon_after(charged, 2.0)


def test_a_table_goes_on_being_read_as_its_run_first_read_it(released):
    """It has an identifier, and a class called NA."""
    path = released("0.2.0-table")
    file = path / "config.toml"
    file.write_text(file.read_text().replace("table.csv", str((path / "table.csv").resolve())))
    run_all([prepare(checked_config(str(file), ["federation.rounds=3"]), path, resume=True)])
    resumed = load_file(path / "model.safetensors")
    for name, values in load_file(path / "unbroken-round-3.safetensors").items():
        np.testing.assert_allclose(resumed[name], values, atol=1e-5)


def test_no_cut_of_a_released_config_changes_the_settings_in_silence(released):
    path = released("0.2.0-dp-defaults")
    text = (path / "config.toml").read_bytes()
    for length in range(text.index(b"[engine]")):
        (path / "config.toml").write_bytes(text[:length])
        with pytest.raises(FedcoupleError, match=r"config\.toml"):
            RunFolder(path).settings()
