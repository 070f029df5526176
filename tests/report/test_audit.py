import json
import shlex
import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from fedcouple.cli.main import app
from fedcouple.report.audit import audit
from fedcouple.report.page import write_report
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import DefendedStrategy, DPFedAvg
from tests.in_process import run_digits
from tests.report.federation import FLIPPERS, ROUNDS, START, run


def printed(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)], catch_exceptions=False).stdout


def restart_of(path):
    return shlex.split(json.loads(printed(path, "--json"))["restart"])


@pytest.mark.parametrize("name", ["undefended", "defended"])
def test_names_who_flipped_what_and_since_when(name, request):
    findings = json.loads(printed(request.getfixturevalue(name), "--json"))
    assert [(a["flip"], a["since"]) for a in findings["attacks"]] == [([1, 9], START)]
    assert findings["clients"] == FLIPPERS
    assert findings["last_clean_round"] == START - 1


def test_an_honest_run_is_clean(tmp_path):
    text = printed(run(DefendedStrategy, tmp_path, attack=(), rounds=60))
    assert "No attack found" in text
    assert "no round is called clean" in text
    findings = json.loads(printed(tmp_path, "--json"))
    assert (findings["attacked"], findings["last_clean_round"]) == (False, None)


def test_noise_is_not_taken_for_innocence(tmp_path):
    run(DPFedAvg, tmp_path, noise_multiplier=1.0, clipping_norm=1.0)
    assert "Found nothing, but could have missed an attack" in printed(tmp_path)
    assert json.loads(printed(tmp_path, "--json"))["attacked"] is None


def test_lost_lines_do_not_shorten_the_run(copy):
    lines = (copy / "rounds.jsonl").read_text().splitlines(keepends=True)
    (copy / "rounds.jsonl").write_text("".join(lines[:10]))
    RunFolder(copy).file_of("evidence", 3).write_bytes(bytes(100))
    text = printed(copy)
    assert f"Audited {ROUNDS - 1} of {ROUNDS} rounds" in text
    assert "round 3 is damaged" in text
    assert f"rounds 11–{ROUNDS} are missing" in text


def test_clients_that_repair_the_model_after_an_attack_are_not_named(tmp_path):
    folder = RunFolder(run(DefendedStrategy, tmp_path, attack=range(START, 30), rounds=45))
    assert audit(folder).clients == FLIPPERS


def test_an_attack_from_the_first_round_leaves_no_clean_one(tmp_path):
    found = audit(RunFolder(run(DefendedStrategy, tmp_path, attack=range(1, ROUNDS + 1))))
    assert found.clients == FLIPPERS
    assert found.last_clean_round == 0


@pytest.mark.parametrize(
    ("attack", "deed"),
    [
        (("attack.scale=10",), "class 1 as class 9"),
        (("attack.name=backdoor", "attack.portion=0.3"), "many classes as class 9"),
        (("attack.name=model-replacement", "attack.portion=0.3"), "many classes as class 9"),
    ],
    ids=["boosted flip", "backdoor", "model replacement"],
)
def test_an_attack_that_succeeds_at_once_is_named_and_its_repair_is_not(tmp_path, attack, deed):
    folder = run_digits(tmp_path, "strategy.name=fedavg", "attack.start=21", "federation.rounds=28", *attack)
    found = audit(folder)
    assert set(found.clients) <= set(folder.about["truth"]["malicious"])
    assert found.headline.endswith(f"clients relabelled {deed} from round 21")


def test_a_model_overwritten_before_anyone_could_be_judged_has_no_clean_round(tmp_path):
    attack = ("attack.start=1", "attack.scale=10")
    folder = run_digits(tmp_path, "strategy.name=fedavg", "federation.rounds=12", *attack)
    findings = json.loads(printed(tmp_path, "--json"))
    assert set(findings["clients"]) <= set(folder.about["truth"]["malicious"])
    assert not findings["last_clean_round"]


def test_the_ground_truth_changes_nothing(copy):
    before = printed(copy, "--json")
    RunFolder(copy).describe(truth={"malicious": ["client-7"], "start": 2, "flips": [[3, 4]]})
    lines = RunFolder(copy).rounds()
    for line in lines:
        for update in line["updates"]:
            update["poisoned"] = update["client"] == "client-7"
    (copy / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert printed(copy, "--json") == before


def test_a_run_cut_off_within_a_line_is_audited_on_the_evidence_that_it_holds(copy):
    lines = (copy / "rounds.jsonl").read_text().splitlines(keepends=True)
    (copy / "rounds.jsonl").write_text("".join(lines[: START + 2]) + lines[START + 2][:50])
    found = audit(RunFolder(copy))
    assert (max(found.replay), found.clients) == (ROUNDS, FLIPPERS)


def test_withheld_evidence_is_not_taken_for_innocence(tmp_path):
    run(DPFedAvg, tmp_path, rounds=3, noise_multiplier=1.0, clipping_norm=1.0, noise_on="aggregate")
    findings = json.loads(printed(tmp_path, "--json"))
    assert (findings["attacked"], findings["last_clean_round"]) == (None, None)
    assert "withheld in rounds 1–3" in printed(tmp_path)


def test_somebody_elses_app_is_pointed_to_its_checkpoint(undefended):
    text = printed(undefended)
    assert f"{START - 1:06d}.safetensors" in text
    assert "fedcouple simulate" not in text


def test_the_restart_uses_the_nearest_clean_checkpoint_and_keeps_earlier_exclusions(copy):
    (copy / "config.toml").write_text('[federation]\nexclude = ["O\'Neil \\"lab\\""]\n')
    folder = RunFolder(copy)
    folder.describe(simulated=True)
    for number in (START - 1, START - 2):
        folder.file_of("checkpoints", number).unlink()
    command = restart_of(copy)
    assert command[2:7] == [str(copy / "config.toml"), "--from", str(copy), "--from-round", str(START - 3)]
    assert tomllib.loads(command[8])["federation"]["exclude"] == [*FLIPPERS, 'O\'Neil "lab"']
    for number in range(1, START - 2):
        folder.file_of("checkpoints", number).unlink()
    assert "--from" not in restart_of(copy)


@pytest.mark.flower
def test_the_printed_restart_recovers_the_victim(tmp_path):
    attacked = run_digits(tmp_path / "a run", "strategy.name=fedavg")
    assert "relabelled class 1 as class 9" in write_report([attacked.path]).read_text("utf-8")
    command = restart_of(attacked.path)
    subprocess.run([sys.executable, "-m", *command], check=True)

    restarted, truth = RunFolder(command[-1]), attacked.about["truth"]
    assert restarted.own_rounds()[0]["round"] == truth["start"]
    found = audit(attacked)
    poisoners = {u["client"] for line in restarted.rounds() for u in line["updates"] if u["poisoned"]}
    assert poisoners <= found.doubts.keys() <= set(truth["malicious"])
    assert attacked.summary()["recall"][1] < 0.7 < 0.85 < restarted.summary()["recall"][1]
    assert audit(restarted).attacks == []
