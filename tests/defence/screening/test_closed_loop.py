"""A quick subset of the robustness and no-harm studies, on digits."""

import pytest

from fedcouple.defence.screening.screen import Screen
from tests.in_process import run_digits

ATTACK = ("attack.start=21", "federation.rounds=30")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run_digits(tmp_path_factory.mktemp("clean"), "federation.rounds=20")


def attacked(clean, out, *overrides):
    return run_digits(out, *ATTACK, *overrides, origin=clean.path)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("attack.availability=0.8",),
        ("attack.malicious=0.6", "attack.availability=uniform"),
        ("attack.skip=0.5",),
        ("attack.portion=0.6",),
        ("attack.source=[3, 4]", "attack.target=[0, 7]"),
        ("attack.freeze-output=true",),
        ("attack.scale=10",),
    ],
    ids=lambda overrides: " ".join(overrides) or "plain",
)
def test_poison_is_kept_out_without_the_cap(clean, tmp_path, overrides):
    run = attacked(clean, tmp_path, "strategy.cap-participation=false", *overrides)
    summary, malicious = run.summary(), run.about["truth"]["malicious"]
    found = summary["detection"]
    assert found["poisoned_updates"] >= 10
    assert found["poisoned_dropped"] >= 0.85 * found["poisoned_updates"]
    honest = [u for line in run.own_rounds() for u in line["updates"] if u["client"] not in malicious]
    assert sum(update["weight"] == 0 for update in honest) <= 0.07 * len(honest)  # 4 of about 65
    assert found["honest_banned"] == 0
    assert summary["accuracy"] >= clean.summary()["accuracy"] - 0.02


@pytest.mark.parametrize("name", ["backdoor", "model-replacement"])
def test_a_backdoor_takes_hold_only_when_undefended(clean, tmp_path, name):
    attack = (f"attack.name={name}", "attack.portion=0.3")
    undefended = attacked(clean, tmp_path / "undefended", *attack, "strategy.name=fedavg")
    defended = attacked(clean, tmp_path / "defended", *attack)
    assert max(line["attack_success"] for line in undefended.own_rounds()) > 0.5
    assert max(line["attack_success"] for line in defended.own_rounds()) < 0.2
    assert defended.summary()["detection"]["honest_banned"] == 0


def test_the_same_attack_works_when_undefended(clean, tmp_path):
    summary = attacked(clean, tmp_path, "strategy.name=fedavg").summary()
    assert summary["recall"][1] < clean.summary()["recall"][1] - 0.25


def test_reasons_name_the_flip(clean, tmp_path):
    updates = [u for line in attacked(clean, tmp_path).own_rounds() for u in line["updates"]]
    bans = [update for update in updates if update["verdict"] == "banned"]
    assert bans
    assert all(ban["reason"].startswith("pulls class 1 toward class 9, ") and ban["poisoned"] for ban in bans)


def test_verdicts_do_not_depend_on_the_truth(clean, tmp_path):
    """A screen that is given nothing but the stored evidence reaches the run's own verdicts."""
    run, screen = attacked(clean, tmp_path), Screen()
    replayed = [[v.outcome.kept_out for v in screen.judge(*entry).verdicts] for entry in run.evidence()]
    recorded = [[u["verdict"] in ("dropped", "banned") for u in line["updates"]] for line in run.rounds()]
    assert replayed == recorded
    assert sorted(screen.banned) == run.summary()["banned"] != []


def test_the_banned_are_not_sampled_until_pardoned(clean, tmp_path):
    run = attacked(clean, tmp_path / "run")
    first, *others = run.summary()["banned"]
    everyone = ("federation.per-round=30", "federation.rounds=31", "attack.malicious=0")
    later = run_digits(tmp_path / "later", *everyone, f"federation.pardon={first}", origin=run.path)
    seated = {update["client"] for update in later.own_rounds()[0]["updates"]}
    assert first in seated
    assert len(seated) == 30 - len(others)
    assert later.summary()["banned"] == others


def test_two_of_six_attacking_from_the_first_round_are_banned(tmp_path):
    six = ("federation.clients=6", "federation.per-round=6", "attack.malicious=0.33")
    run = run_digits(tmp_path, *six, "attack.start=1", "federation.rounds=18")
    summary = run.summary()
    bans = [u for line in run.rounds() for u in line["updates"] if u["verdict"] == "banned"]
    assert [ban["flip"] for ban in bans] == [[1, 9]] * 2
    assert (summary["detection"]["malicious_banned"], summary["detection"]["honest_banned"]) == (2, 0)
    assert summary["recall"][1] > 0.85


@pytest.mark.parametrize(
    "overrides",
    [
        ("data.partition=dirichlet",),
        ("federation.always-online=0.1",),
        ("training.decay=0.1", "training.decay-every=20"),
        ("federation.clients=4", "federation.per-round=4"),
        (
            "federation.clients=5",
            "federation.per-round=5",
            "data.partition=missing-class",
            "data.missing-classes=8",
            "data.missing-share=0.8",
        ),
    ],
    ids=lambda overrides: overrides[-1],
)
def test_honest_federations_are_left_alone(tmp_path, overrides):
    summary = run_digits(tmp_path, "attack.malicious=0", "federation.rounds=40", *overrides).summary()
    assert summary["banned"] == []
    assert summary["detection"]["honest_dropped"] <= 0.01 * summary["detection"]["honest_updates"]
