"""Damaged run folders: nothing is lost, and nothing is misread."""

import shutil

import pytest
import torch
from torch import nn

from fedcouple.errors import FedcoupleError
from fedcouple.runs import writer
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.gaps import Cause, Gap, find_gaps
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import prepare
from fedcouple.tasks import loading
from tests.in_process import model_bytes, run_all, run_digits, without_times
from tests.runs.deployed import run_deployed

SMALL = ("federation.rounds=6", "federation.per-round=3", "training.epochs=1")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run_digits(tmp_path_factory.mktemp("whole"), *SMALL)


@pytest.fixture
def run(whole, tmp_path):
    return RunFolder(shutil.copytree(whole.path, tmp_path / "run"))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def zero(file):
    file.write_bytes(bytes(file.stat().st_size))


def zero_a_block(file):
    content = bytearray(file.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 512] = bytes(512)
    file.write_bytes(content)


def keep_lines(run, count):
    file = run.path / "rounds.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:count]) + '{"rou')


def test_a_run_without_checkpoints_is_left_as_it_is(run):
    shutil.rmtree(run.path / "checkpoints")
    before = contents(run.path)
    with pytest.raises(FedcoupleError, match="reached round 6, but has no whole checkpoint"):
        run_digits(run.path, *SMALL, resume=True)
    assert contents(run.path) == before


@pytest.mark.parametrize(
    ("damage", "done"),
    [
        (lambda run: cut(run.file_of("checkpoints", 6)), 5),
        (lambda run: zero_a_block(run.file_of("checkpoints", 6)), 5),
        (lambda run: shutil.copy(run.file_of("checkpoints", 2), run.file_of("checkpoints", 6)), 5),
        (lambda run: [run.file_of("checkpoints", number).unlink() for number in (4, 5, 6)], 3),
        (lambda run: keep_lines(run, 4), 4),
    ],
)
def test_a_run_resumes_from_its_last_whole_round_and_keeps_what_came_after(whole, run, damage, done):
    damage(run)
    before = contents(run.path)
    job = prepare(checked_config("digits", SMALL), run.path, resume=True)
    run_all([job])
    assert (job.done, job.superseded) == (done, run.path / "superseded" / "1")
    assert model_bytes(run) == model_bytes(whole)
    assert without_times(run.rounds()) == without_times(whole.rounds())
    assert set(before.values()) <= set(contents(run.path).values())


@pytest.mark.parametrize("name", ["config.toml", "summary.json", "confusion.json", "model.safetensors"])
def test_a_resume_mends_the_files_that_follow_from_others(whole, run, name):
    cut(run.path / name)
    (run.path / "checkpoints" / ".000007.safetensors.partial").touch()
    assert RunFolder(run.path).settings() == whole.settings()
    run_digits(run.path, *SMALL, resume=True)
    assert model_bytes(run) == model_bytes(whole)
    assert run.summary() == whole.summary()
    assert (run.path / "config.toml").read_text() == (whole.path / "config.toml").read_text()
    assert not list(run.path.rglob("*.partial"))


def test_an_edit_of_the_runs_own_config_is_held_against_the_run(run):
    file = run.path / "config.toml"
    file.write_text(file.read_text().replace("learning-rate = 0.1", "learning-rate = 0.2"))
    with pytest.raises(FedcoupleError, match=r"learning-rate: the run has 0\.1, not 0\.2"):
        prepare(checked_config(str(file)), run.path, resume=True)


def test_readers_learn_which_rounds_are_missing_and_why(run):
    keep_lines(run, 4)
    zero(run.file_of("evidence", 1))
    zero_a_block(run.file_of("evidence", 2))
    run.file_of("evidence", 4).unlink()
    for kind in ("evidence", "checkpoints"):
        shutil.copy(run.file_of(kind, 3), run.path / kind / "000010 (1).safetensors")
    assert run.last_round() == run.checkpoint().round == 6
    with pytest.raises(FedcoupleError, match=r"Cannot read .*000001\.safetensors"):
        list(run.evidence())
    assert [number for number, _ in run.evidence(skip_damaged=True)] == [3, 5, 6]
    assert [str(gap) for gap in find_gaps(run)] == [
        "The scores and verdicts of rounds 5–6 are missing from rounds.jsonl or inherited.jsonl.",
        "The evidence of rounds 1–2 is damaged.",
        "The evidence of round 4 is missing from the run folder.",
    ]


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff"])
def test_a_damaged_text_file_is_named(run, content):
    for name, read in (("rounds.jsonl", run.rounds), ("summary.json", run.summary)):
        (run.path / name).write_bytes(content + b"\n")
        with pytest.raises(FedcoupleError, match=name):
            read()


def test_evidence_is_bounded_by_its_first_and_last_rounds(whole, tmp_path, monkeypatch):
    size = whole.file_of("evidence", 1).stat().st_size
    monkeypatch.setattr(writer, "EVIDENCE_MEGABYTES", 4.5 * size / 2**20)
    small = (*SMALL, "engine.history-megabytes=0")
    run = run_digits(tmp_path / "run", *small)
    assert run.numbers_of("evidence") == [1, 2, 5, 6]
    fork = run_digits(tmp_path / "fork", *small, "federation.rounds=8", origin=run.path)
    assert fork.numbers_of("evidence") == [1, 2, 7, 8]
    assert find_gaps(fork) == [Gap(Cause.OVER_LIMIT, [3, 4, 5, 6])]


def test_withheld_evidence_is_told_from_lost_evidence(tmp_path):
    noise = ("strategy.noise-multiplier=1.0", "strategy.clipping-norm=1.0", "strategy.noise-on=aggregate")
    run = run_digits(tmp_path, *SMALL, "federation.rounds=2", "strategy.name=dp-fedavg", *noise)
    assert find_gaps(run) == [Gap(Cause.WITHHELD, [1, 2])]


def test_a_deployment_and_a_simulation_never_continue_each_other(run, tmp_path):
    config = checked_config("digits", SMALL)
    run_deployed(prepare(config, tmp_path / "real", simulated=False))
    before = contents(tmp_path)
    with pytest.raises(FedcoupleError, match="holds a deployment's run"):
        prepare(config, tmp_path / "real", resume=True)
    with pytest.raises(FedcoupleError, match="holds a simulation"):
        prepare(config, run.path, resume=True, simulated=False)
    assert contents(tmp_path) == before
    # Real rounds cannot be repeated, so lost lines cost a deployment none of its training.
    keep_lines(RunFolder(tmp_path / "real"), 2)
    longer = checked_config("digits", [*SMALL, "federation.rounds=7"])
    assert prepare(longer, tmp_path / "real", resume=True, simulated=False).done == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("cat", "zebra", "its classes are dog, zebra, but"), ("3.5,", "4.25,", "the examples have changed")],
)
def test_changed_data_is_refused(tmp_path, old, new, message):
    rows = "size,weight,label\n" + "".join(
        f"{i % 7}.5,{i % 5}.25,{('cat', 'dog')[i % 2]}\n" for i in range(60)
    )
    (tmp_path / "a.csv").write_text(rows)
    (tmp_path / "run.toml").write_text(
        'data = { path = "a.csv", label = "label" }\nfederation = { clients = 3, per-round = 3, rounds = 1 }'
    )
    run_all([prepare(checked_config(str(tmp_path / "run.toml")), tmp_path / "run")])
    (tmp_path / "a.csv").write_text(rows.replace(old, new))
    loading._load_once.cache_clear()  # as in a new command
    with pytest.raises(FedcoupleError, match=message):
        prepare(checked_config(str(tmp_path / "run.toml")), tmp_path / "run", resume=True)


def test_a_changed_frozen_base_is_refused(tmp_path, monkeypatch):
    pretrained = torch.ones(8, 64)

    def build(shape, outputs):
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8).requires_grad_(False), nn.Linear(8, outputs))
        model[1].weight.copy_(pretrained)
        return model

    monkeypatch.setattr("fedcouple.plugins.load", lambda name: build)
    config = checked_config("digits", ["model.name=own:build", "federation.rounds=1"])
    run_all([prepare(config, tmp_path / "run")])
    assert prepare(config, tmp_path / "run", resume=True).done == 1
    pretrained[0, 0] = 2
    with pytest.raises(FedcoupleError, match="frozen parameters have changed"):
        prepare(config, tmp_path / "run", resume=True)
