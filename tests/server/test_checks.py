import pytest

from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.server.checks import checked_config
from fedcouple.settings import load_config


def test_every_bad_setting_is_reported_at_once():
    overrides = {
        "federation.round=3": "federation.round: unknown key; did you mean federation.rounds?",
        "training.learning-rate=nan": "training.learning-rate: input should be a finite number",
        "attack.malicious=1.5": "attack.malicious: input should be less than or equal to 1",
        "attack.source=Trouser": "attack.source: there is no class 'Trouser'",
        "federation.per-round=31": "31 seats, but only 30 clients",
        "strategy.window=3": "strategy.window: this strategy has no such option",
        "federation.exclude=nobody": "federation.exclude: no 'nobody'",
        "seed": "write KEY=VALUE",
    }
    with pytest.raises(SettingsError) as raised:
        checked_config("digits", list(overrides))
    assert len(raised.value.problems) == len(overrides)
    for expected in overrides.values():
        assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["strategy.name=krum", "strategy.num-malicious-nodes=8"], "K − f − 2 ≥ 1"),
        (["strategy.name=dp-fedavg", "strategy.clipping-norm=0"], "strategy.clipping-norm"),
        (["strategy.name=average"], "'average' is not one of"),
        (["attack.target=1"], "cannot be flipped to itself"),
        (["attack.source=[1, 2]"], "one target for each source"),
        (["federation.clients=10001"], "less than or equal to 10000"),
        (["federation.clients=5000"], "examples"),
        (["federation.rounds=true"], "valid integer"),
        (["federation=3"], "federation"),
        (["data.name=fashion-mnist", "data.path=/no/such/folder"], "data.path"),
        (["model.name=missing.py:model"], "cannot load"),
    ],
)
def test_a_bad_setting_names_its_cause(overrides, expected):
    with pytest.raises(SettingsError, match=expected):
        checked_config("digits", overrides)


def test_a_file_from_notepad_reads_as_a_clean_one(tmp_path):
    text = '[data]\nname = "digits"\n[federation]\nrounds = 7\n'
    (tmp_path / "clean.toml").write_text(text)
    (tmp_path / "saved.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(str(tmp_path / "saved.toml")) == load_config(str(tmp_path / "clean.toml"))
    (tmp_path / "wide.toml").write_text(text, encoding="utf-16")
    with pytest.raises(FedcoupleError, match=r"wide\.toml is not UTF-8"):
        load_config(str(tmp_path / "wide.toml"))


def test_paths_count_from_the_file_and_from_the_command(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "run.toml").write_text('data.path = "train.csv"')
    monkeypatch.chdir(tmp_path)
    data = load_config("job/run.toml", ["data.test-path=2024"]).data
    assert (data.path, data.test_path) == (str(tmp_path / "job" / "train.csv"), str(tmp_path / "2024"))
