import pytest

from fedcouple.cli.progress import print_start
from fedcouple.client.app import train
from fedcouple.defence.privacy import Privacy
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.runs import writer
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.ledger import restore_charges
from fedcouple.server.budget import final_guarantee
from fedcouple.server.checks import checked_config
from fedcouple.server.jobs import prepare
from tests.in_process import run_all
from tests.runs.deployed import run_deployed
from tests.support import model_in, round_of

NOISE = ("strategy.name=dp-fedavg", "strategy.noise-multiplier=4.0", "strategy.clipping-norm=0.5")
SMALL = (*NOISE, "federation.rounds=3", "federation.per-round=2", "training.epochs=1")


def epsilon_after(rounds):
    privacy = Privacy(noise_multiplier=4.0, clipping_norm=0.5)
    for _ in range(rounds):
        privacy.charge(seeded=False)
    return privacy.guarantee().epsilon


def test_every_model_that_goes_out_is_paid_for_however_many_checkpoints_fail(tmp_path, monkeypatch):
    config, sent, write = checked_config("digits", SMALL), set(), writer.write_atomically

    def answer(instruction):
        if round_of(instruction) > 1:
            sent.add(next(iter(model_in(instruction).values())).tobytes())
            account = Privacy(noise_multiplier=4.0, clipping_norm=0.5)
            assert restore_charges(RunFolder(tmp_path), account)
            paid.append(account.guarantee().epsilon >= epsilon_after(len(sent)))
        return train(instruction, None)

    def full_disk(path, content):
        if path == RunFolder(tmp_path).file_of("checkpoints", 2):
            raise FedcoupleError("No space left")
        write(path, content)

    paid = []
    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_atomically", full_disk)
        for attempt in range(3):
            with pytest.raises(FedcoupleError, match="No space left"):
                run_deployed(prepare(config, tmp_path, resume=attempt > 0, simulated=False), answer)
    job = prepare(config, tmp_path, resume=True, simulated=False)
    announced = final_guarantee(config, RunFolder(tmp_path), job.done)
    run_deployed(job, answer)
    assert len(sent) == 5
    assert paid == [True] * 16  # four attempts, two rounds, two clients
    # Round 1, then four attempts at rounds 2 and 3.
    assert RunFolder(tmp_path).summary()["privacy"]["epsilon"] == announced.epsilon == epsilon_after(9)


def test_the_epsilon_is_said_before_the_run(tmp_path, capsys):
    first = prepare(checked_config("digits", SMALL), tmp_path / "a")
    print_start(first)
    assert f"Privacy by round 3: ε = {epsilon_after(3):.4g} at" in capsys.readouterr().out
    run_all([first])
    assert RunFolder(first.out).summary()["privacy"]["epsilon"] == epsilon_after(3)
    longer = checked_config("digits", [*SMALL, "federation.rounds=100"])
    print_start(prepare(longer, tmp_path / "b", origin=first.out))
    printed = capsys.readouterr().out
    assert f"ε = {epsilon_after(100):.4g} at" in printed
    assert "guarantees next to nothing" in printed


@pytest.mark.parametrize(
    ("overrides", "missing"),
    [
        (["strategy.name=dp-fedavg"], ["noise-multiplier", "clipping-norm"]),
        (["strategy.aggregator=dp-fedavg", "strategy.clipping-norm=1.0"], ["noise-multiplier"]),
        (["strategy.name=median", "strategy.noise-multiplier=1.0"], ["clipping-norm"]),
    ],
)
def test_noise_needs_both_its_values(overrides, missing):
    with pytest.raises(SettingsError) as raised:
        checked_config("digits", overrides)
    assert [problem.split(":")[0] for problem in raised.value.problems] == [f"strategy.{k}" for k in missing]


TARGETED = (*(setting for setting in SMALL if "multiplier" not in setting), "strategy.target-epsilon=8")


@pytest.mark.parametrize("more", [(), ("strategy.name=median", "strategy.delta=0.01")])
def test_a_run_ends_at_its_target_epsilon(more, tmp_path):
    run_all([prepare(checked_config("digits", [*TARGETED, *more]), tmp_path)])
    assert 7.9999 < RunFolder(tmp_path).summary()["privacy"]["epsilon"] <= 8


def test_a_resume_cannot_stretch_a_target_over_more_rounds(tmp_path):
    run_all([prepare(checked_config("digits", TARGETED), tmp_path)])
    assert prepare(checked_config("digits", TARGETED, resumed=tmp_path), tmp_path, resume=True).done == 3
    longer = checked_config("digits", [*TARGETED, "federation.rounds=6"], resumed=tmp_path)
    with pytest.raises(SettingsError, match="noise-multiplier: the run has"):
        prepare(longer, tmp_path, resume=True)


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("target-epsilon=0", "target-epsilon"),
        ("target-epsilon=inf", "target-epsilon"),
        ("noise-multiplier=1.0", "target-epsilon"),
        ("delta=2", "delta"),
    ],
)
def test_a_bad_target_is_named_once(setting, key):
    with pytest.raises(SettingsError) as raised:
        checked_config("digits", [*TARGETED, f"strategy.{setting}"])
    assert [problem.split(":")[0] for problem in raised.value.problems] == [f"strategy.{key}"]
