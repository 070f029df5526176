"""Alerts, status and the start of a roll-back, on run folders that the tests write."""

import json

import numpy as np
import pytest

from fedcouple.defence.pipeline import RoundResult
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.errors import FedcoupleError
from fedcouple.launch.address import Address
from fedcouple.launch.credentials import create_credentials
from fedcouple.launch.operation import alerts
from fedcouple.launch.processes import free_port
from fedcouple.launch.server import prepare_job
from fedcouple.launch.serving import Deployment
from fedcouple.runs.folder import Checkpoint, RunFolder
from fedcouple.runs.lines import line_of
from fedcouple.runs.storage import pack
from fedcouple.runs.writer import RunWriter
from tests.deployment.harness import fedcouple, status

HELD = Verdict("client-0", Outcome.DROPPED, "pulls", score=5.0, factor=0)
PROBATION = Verdict("client-1", Outcome.DOWN_WEIGHTED, "may pull", score=3.0, factor=0.5)
UNCHOSEN = Verdict("client-2", Outcome.DROPPED, "not chosen by Krum")
BANNED = Verdict("client-3", Outcome.BANNED, "proof", score=9.0, factor=0)
SILENT = Verdict("client-0", Outcome.REJECTED, "no reply")


def test_a_hold_and_the_brake_are_each_told_once_and_a_failing_receiver_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "RETRY_PAUSES", [0])
    monkeypatch.setenv("no_proxy", "*")
    heard, said = [], []
    failing = [
        alerts.command_receiver("false"),
        alerts.webhook_receiver(f"http://127.0.0.1:{free_port()}/secret"),
    ]
    told = alerts.Alerts(tmp_path, [*failing, heard.append], said.append)
    for number, verdicts in enumerate([[HELD, PROBATION, UNCHOSEN], [SILENT], [HELD]], 1):
        told.tell_of(RoundResult(number, verdicts, notices=alerts.BRAKE[:1] * (number > 1)))
    told.close()
    assert [(a["event"], a["client"], a["round"]) for a in map(json.loads, heard)] == [
        ("held", "client-0", 1),
        ("brake", None, 2),
    ]
    assert len(said) == 4 and "secret" not in str(said)
    assert "the command exited with 1" in str(said)


@pytest.fixture
def prepare(tmp_path):
    credentials = create_credentials(tmp_path / "keys", 4, ["localhost"])

    def prepare(out, **options):
        deployment = Deployment(credentials, Address("localhost", 1), None, tmp_path / out, **options)
        return RunFolder(prepare_job("digits", [], deployment).out)

    return prepare


@pytest.fixture
def run(prepare):
    writer = RunWriter(folder := prepare("run"))
    for number, verdicts in enumerate([[], [HELD, PROBATION, UNCHOSEN], [SILENT, BANNED]], 1):
        checkpoint = pack(vars(Checkpoint(number, {"w": np.zeros(1)}, {}, [])))
        writer.append(line_of(RoundResult(number, verdicts)), None, checkpoint)
    writer.close()
    return folder


def test_status_tells_a_hold_from_probation_and_from_a_rules_choice(run):
    found = status(run.path)
    assert (found["status"], found["round"]) == ("stopped", 3)
    assert [(c["state"], c["reason"], c["since"]) for c in found["clients"]] == [
        ("held", "pulls", 2),
        ("probation", "may pull", 2),
        ("dropped", "not chosen by Krum", 2),
        ("banned", "proof", 3),
    ]
    fedcouple("pardon", run.path, "client-3")
    assert status(run.path)["banned"] == []


def test_a_decision_that_a_full_disk_cut_short_costs_no_other(run):
    fedcouple("ban", run.path, "client-0")
    with (run.path / "decisions.jsonl").open("a") as file:
        file.write('{"time": "20')
    fedcouple("trust", run.path, "client-1")
    assert [decision["action"] for decision in status(run.path)["decisions"]] == ["ban", "trust"]


def test_a_roll_back_keeps_later_bans_decisions_and_privacy_charges(run, prepare):
    fedcouple("trust", run.path, "client-2")
    (run.path / "privacy.json").write_text('{"spent": "in three rounds"}')
    again = prepare("again", origin=run.path, origin_round=1, exclude=["client-0"])
    found = status(again.path)
    assert (found["round"], found["banned"], found["trusted"]) == (1, ["client-0", "client-3"], ["client-2"])
    assert (again.path / "privacy.json").read_text() == '{"spent": "in three rounds"}'


def test_a_simulations_evidence_never_reaches_real_clients(run, prepare):
    del run.about["server"]
    run.describe(simulated=True)
    with pytest.raises(FedcoupleError, match="about other clients"):
        prepare("again", origin=run.path)
    with pytest.raises(FedcoupleError, match="nothing would act"):
        fedcouple("ban", run.path, "client-0")
