import collections
import csv
import re
import statistics
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import kstest

from fedcouple.cli import studies
from fedcouple.cli.sweep import STUDIES
from fedcouple.errors import FedcoupleError, SettingsError
from fedcouple.runs.folder import RunFolder
from fedcouple.settings import validate
from fedcouple.studies import sweep_file
from fedcouple.studies.metrics import METRICS, undefended_poison
from fedcouple.studies.study import Study
from fedcouple.studies.sweep_file import read_sweep
from tests.in_process import model_bytes, run_all, run_digits

GRID = """
base = "digits"
seeds = [0, 1]
metrics = ["victim-recall", "kept-out"]
settings = { federation.rounds = 8, attack.start = 6, strategy.name = "fedavg" }
grid.attack.malicious = [0.0, 0.2, 0.4]
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    in_process = SimpleNamespace(run=lambda jobs, on_progress: run_all(jobs))
    monkeypatch.setattr(studies, "simulator", lambda configs: nullcontext(in_process))

    def make(text, *overrides):
        (tmp_path / "sweep.toml").write_text(text)
        return Study(read_sweep(tmp_path / "sweep.toml", overrides), tmp_path / "store")

    return make


def rows_of(file):
    return list(csv.DictReader(file.open(encoding="utf-8-sig")))


def test_shared_rounds_run_once_and_give_the_results_of_separate_runs(study, tmp_path):
    first = study(GRID)
    assert (first.rounds_left, first.rounds_if_separate) == (2 * (5 + 3 * 3), 2 * 3 * 8)
    results = studies.run_and_publish(first, tmp_path / "out")
    recalls = []
    for result in results[-2:]:
        settings = ("federation.rounds=8", "attack.start=6", "strategy.name=fedavg", "attack.malicious=0.4")
        alone = run_digits(tmp_path / f"alone-{len(recalls)}", *settings, f"seed={result.cell.config.seed}")
        assert model_bytes(RunFolder(result.folder)) == model_bytes(alone)
        assert undefended_poison(result.cell.config) == pytest.approx(
            alone.summary()["detection"]["poisoned_weight"]
        )
        recalls.append(alone.summary()["recall"][1])
    row = rows_of(tmp_path / "out" / "table.csv")[2]
    assert (float(row["mean"]), float(row["spread"])) == pytest.approx(
        (statistics.mean(recalls), statistics.stdev(recalls))
    )
    assert (tmp_path / "out" / "heatmap.png").read_bytes().startswith(b"\x89PNG")

    assert study(GRID).rounds_left == 0
    assert study(GRID, "attack.portion=0.5").rounds_left == 2 * 2 * 3
    assert study(GRID, "attack.start=4").rounds_left == 2 * 2 * 5  # from a checkpoint within a kept run
    assert study(GRID, "training.momentum=0.1").rounds_left == first.rounds_left


def test_a_failed_cell_costs_no_other_and_labels_stay_text(study, tmp_path):
    text = """
    base = "digits"
    settings.federation.rounds = 2
    rows = [{ label = "=1+1 | $x^$ [red]" }, { label = "broken", strategy.output-layer = "nothing" }]
    """
    with pytest.raises(FedcoupleError, match=r"1 of 2 cells failed:\n  broken.*output layer"):
        studies.run_and_publish(study(text), tmp_path / "out")
    good, bad = rows_of(tmp_path / "out" / "cells.csv")
    assert (good["row"], good["error"], bad["accuracy"]) == ("'=1+1 | $x^$ [red]", "", "")
    assert "| =1+1 \\| $x^$ [red] | 0." in (tmp_path / "out" / "table.md").read_text()
    assert study(text).rounds_left == 2


def test_bad_cells_are_all_reported_before_anything_runs(study, tmp_path):
    with pytest.raises(SettingsError) as raised:
        study('base = "digits"\ngrid.attack.malicious = [0.1, 2.0]\ngrid.attack.source = [1, "cat"]')
    assert len(raised.value.problems) == 2
    assert not (tmp_path / "store").exists()


RANDOM = """
base = "digits"
seeds = 60
settings.federation.rounds = 1
columns = [{ label = "drawn" }, { label = "fixed", attack.malicious = 0.5 }]
[random]
training.learning-rate = { log-uniform = [0.0001, 1] }
attack.malicious = { uniform = [0, 0.4] }
training.epochs = { integer = [1, 3] }
strategy.name = { choice = ["fedavg", "median"] }
"""


def test_settings_are_drawn_by_seed_and_shared_by_a_seeds_cells(study, tmp_path):
    cells = study(RANDOM).cells
    drawn, fixed = ([cell.config for cell in cells if cell.column == name] for name in ("drawn", "fixed"))
    assert [config.training for config in drawn] == [config.training for config in fixed]
    assert {config.attack.malicious for config in fixed} == {0.5}
    assert kstest([config.attack.malicious for config in drawn], "uniform", (0, 0.4)).pvalue > 0.01
    assert kstest(np.log10([c.training.learning_rate for c in drawn]), "uniform", (-4, 4)).pvalue > 0.01
    assert len({(config.training.epochs, config.strategy.name) for config in drawn}) == 3 * 2

    wider = study(RANDOM + "training.momentum = { uniform = [0, 0.9] }", "seed=7")
    assert wider.cells[0].drawn.items() > cells[7].drawn.items()
    studies.run_and_publish(wider, tmp_path / "out")
    row = rows_of(tmp_path / "out" / "cells.csv")[0]
    assert float(row["training.momentum"]) == RunFolder(row["run"]).settings()["training"]["momentum"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("training.momentum = [0, 1]", "write KEY = { uniform"),
        ("training.momentum = { uniform = [0.9, 0.1] }", "the lower first"),
        ("training.momentum = { uniform = [0, inf] }", "two numbers"),
        ("training.momentum = { log-uniform = [0, 0.9] }", "above 0"),
        ("training.batch-size = { integer = [1, 2.5] }", "whole numbers"),
        ("data.partition = { choice = [] }", "a list of values"),
        ("seed = { integer = [0, 9] }", "the seed decides"),
        ("training.momentum = { uniform = [1, 2] }", "(seed 0 drew"),
    ],
)
def test_a_bad_range_is_named(study, line, problem):
    with pytest.raises(SettingsError, match=re.escape(problem)):
        study(f'base = "digits"\n[random]\n{line}')


def test_a_regression_sweep_tabulates_its_own_metrics(study, tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 3))
    np.savetxt(tmp_path / "table.csv", rows, "%g", ",", header="a,b,y", comments="")
    text = """
    metrics = ["metrics.rmse", "victim-recall"]
    settings = { federation.rounds = 1, data = { path = "table.csv", label = "y", task = "regression" } }
    """
    (result,) = studies.run_and_publish(study(text), tmp_path / "out")
    rmse = RunFolder(result.folder).summary()["metrics"]["rmse"]
    assert result.values == {"metrics.rmse": rmse, "victim-recall": None}


def test_figures_draw_and_measure_the_window(study, tmp_path):
    text = (
        'base = "digits"\nscatter = true\nmetrics = ["definition-1", "cluster-agreement", "poisoned-share"]\n'
    )
    settings = ("federation.rounds=15", "attack.start=14", "attack.availability=0.5", "strategy.name=fedavg")
    (result,) = studies.run_and_publish(study(text, *settings), tmp_path / "out")
    poisoned = RunFolder(result.folder).summary()["detection"]["poisoned_updates"]
    assert result.values["poisoned-share"] == poisoned / 50
    assert result.values["definition-1"] == 1
    assert (tmp_path / "out" / "scatter.png").exists()


def test_a_window_tells_pausing_attackers_and_clients_without_the_class_apart(study, tmp_path):
    settings = ("data.partition=missing-class", "data.missing-classes=1", "attack.skip=0.5", "attack.start=1")
    text = 'base = "digits"\nsettings = { federation.rounds = 1, federation.per-round = 30 }'
    (result,) = studies.run_and_publish(study(text, *settings), tmp_path / "out")
    kinds = collections.Counter(result.run.window.kinds)
    # Of 30 clients, 30% lack the class and 20% attack.
    assert (kinds["lacks the class"], kinds["honest"]) == (9, 15)
    assert kinds["poisoned"] == result.run.detection["poisoned_updates"] == 6 - kinds["attacker, pausing"] < 6


def test_a_table_shows_its_note_and_leaves_out_empty_columns(study, tmp_path):
    text = """
    base = "digits"
    note = "They found *none*."
    metrics = ["accuracy", "attack-success"]
    settings = { federation.rounds = 1, attack.start = 1 }
    columns = [{ label = "Flip" }, { label = "Backdoor", attack.name = "backdoor" }]
    """
    studies.run_and_publish(study(text), tmp_path / "out")
    lines = (tmp_path / "out" / "table.md").read_text().splitlines()
    assert "They found \\*none\\*." in lines
    headers = [lines[at - 1 : at + 1] for at, line in enumerate(lines) if line.startswith("|---")]
    assert headers == [["|  | Flip | Backdoor |", "|---|--:|--:|"], ["|  | Backdoor |", "|---|--:|"]]


@pytest.mark.parametrize("file", sorted(STUDIES.glob("*.toml")), ids=lambda file: file.stem)
def test_each_shipped_study_fits_the_schema(file, monkeypatch):
    def schema_only(flat):
        config, problems = validate(flat)
        assert not problems
        return config

    monkeypatch.setattr(sweep_file, "checked", schema_only)
    sweep = read_sweep(file)
    assert set(sweep.file.metrics) <= METRICS.keys()
    assert all(cell.published.keys() <= set(sweep.file.metrics) for cell in sweep.cells)
