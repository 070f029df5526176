import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from benchmarks.reports import Size, generate
from fedcouple.errors import FedcoupleError
from fedcouple.report.page import closing_report, write_report
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import CouplingFilter, DefendedStrategy, DPFedAvg
from tests.report.federation import CLIENTS, FLIPPERS, ROUNDS, START, run

AWKWARD = "</script><b id=x>$\\é{{1}}$&"


class Page(HTMLParser):
    """A page's tags, the text that it shows, and each run's data."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.data, self._shown, self._within = [], [], [], None
        self.feed(html)
        self.text = " ".join(" ".join(self._shown).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._within = dict(attributes).get("type", tag)

    def handle_endtag(self, tag):
        self._within = None

    def handle_data(self, data):
        if self._within == "application/json":
            self.data.append(json.loads(data))
        elif self._within not in ("script", "style"):
            self._shown.append(data)


def page_of(*runs, out=None):
    return Page(write_report(runs, out).read_text("utf-8"))


@pytest.fixture(scope="module")
def page(undefended):
    return page_of(undefended)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    names = [f"{seat:02}{AWKWARD}" for seat in range(CLIENTS)]
    classes = [f"_{c}{AWKWARD}" for c in range(10)]
    return write_report([run(CouplingFilter, tmp_path_factory.mktemp("a"), names=names, class_names=classes)])


def test_opens_with_the_answer_and_its_cost(page, undefended):
    opening, lines = page.text[:900], RunFolder(undefended).rounds()
    assert f"4 clients relabelled class 1 as class 9 from round {START}" in opening
    assert f"kept out 0 of the {4 * (ROUNDS - START + 1)} updates" in opening
    assert f"{lines[START - 2]['recall'][1]:.3f} → {lines[-1]['recall'][1]:.3f}" in opening
    assert ", ".join(FLIPPERS) in opening


def test_the_views_are_the_papers_pca_and_the_mean_pull(page, undefended):
    (window,) = [window for window in page.data[0]["views"]["windows"] if window["opens"]]
    rounds = [e for number, e in RunFolder(undefended).evidence() if START <= number < START + 5]
    flipper = np.isin(np.concatenate([e.clients for e in rounds]), FLIPPERS)
    rows = np.concatenate([e.row_sketches[:, 1] for e in rounds]).astype(float)
    expected, view = PCA(2).fit_transform(StandardScaler().fit_transform(rows)), window["views"]["1"]
    drawn = view["unit"] * np.column_stack([view["x"], view["y"]])
    np.testing.assert_allclose(abs(drawn), abs(expected), atol=view["unit"])
    assert [cluster == "1" for cluster in view["cluster"]] == flipper.tolist()

    pull, mean = window["pull"], np.concatenate([e.pull for e in rounds])[flipper].mean(axis=0)
    below = [mean[row, column] for row in range(10) for column in range(row)]
    np.testing.assert_allclose(pull["unit"] * np.array(pull["groups"]["named"]), below, atol=pull["unit"])


def test_the_map_holds_every_recorded_verdict(defended):
    (data,) = page_of(defended).data
    kinds, reasons = data["map"]["kinds"], data["map"]["reasons"]
    for line, cells in zip(RunFolder(defended).rounds(), data["map"]["rounds"], strict=True):
        mapped = [(data["clients"][c], kinds[k], reasons[r]) for c, k, r in np.reshape(cells, (-1, 3))]
        assert mapped == [(u["client"], u["verdict"], u["reason"]) for u in line["updates"]]


def test_detection_is_scored_where_the_truth_is_known(copy):
    guilty = {*FLIPPERS[1:], "client-8", "client-9"}
    lines = RunFolder(copy).rounds()
    for line in lines:
        for update in line["updates"]:
            update["poisoned"] = update["client"] in guilty
    (copy / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    RunFolder(copy).describe(truth={"malicious": [*guilty], "attack": "x", "start": 1, "flips": [[1, 9]]})
    assert "Clients named by the audit 3 1 2 0.750 0.600" in page_of(copy).text


def test_names_stay_text_and_nothing_is_fetched(awkward):
    page = Page(awkward.read_text("utf-8"))
    assert f"relabelled _1{AWKWARD} as _9{AWKWARD}" in page.text
    assert f"Accuracy _1{AWKWARD} Since the attack began" in page.text  # the chart's legend
    assert page.data[0]["clients"][0] == f"00{AWKWARD}"
    assert not any(attributes.get("id") == "x" for _, attributes in page.tags)
    links = [value for _, found in page.tags for key, value in found.items() if re.search("src|href", key)]
    assert all(link.startswith("#") for link in links)
    assert str(awkward.parent) not in awkward.read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_every_figure(awkward, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    page = Page(subprocess.run([*command, awkward.as_uri()], capture_output=True, text=True).stdout)
    tags = [tag for tag, _ in page.tags]
    (window,) = [window for window in page.data[0]["views"]["windows"] if window["opens"]]
    assert tags.count("circle") == 2 * len(window["clients"])
    assert tags.count("svg") == tags.count("figure") == tags.count("button")
    assert not any(attributes.get("id") == "x" for _, attributes in page.tags)


def test_one_round_without_a_head_or_an_accuracy(tmp_path):
    page = page_of(run(CouplingFilter, tmp_path, rounds=1, evaluate=None, output_layer="none"))
    assert "no class output layer" in page.text
    assert "recorded no accuracy" in page.text
    assert [list(window["views"]) for window in page.data[0]["views"]["windows"]] == [["-1"]]


def test_a_run_without_a_round(tmp_path):
    DefendedStrategy(run_folder=tmp_path)
    assert "not marked as finished" in page_of(tmp_path).text


def test_runs_side_by_side_with_their_epsilon(undefended, defended, tmp_path):
    options = {"noise_multiplier": 1.0, "clipping_norm": 1.0, "noise_on": "aggregate"}
    private = run(DPFedAvg, tmp_path / "private", rounds=3, **options)
    page = page_of(undefended, defended, private, out=tmp_path / "all.html")
    assert len(page.data) == 3
    assert f"ε = {RunFolder(private).summary()['privacy']['epsilon']:.4g}" in page.text
    assert "Evidence was withheld" in page.text


@pytest.mark.parametrize("size", [Size(1000, 1000, 3, 10), Size(10, 5, 6, 1000)], ids=["clients", "classes"])
def test_a_thousand_clients_or_classes_make_a_small_page(size, tmp_path):
    path = write_report([generate(tmp_path, size).path])
    assert path.stat().st_size < 3e6
    assert Page(path.read_text("utf-8")).data[0]["confusion"]["total"] == size.classes


def test_bad_arguments_name_their_cause(undefended, defended, tmp_path):
    for runs, out, cause in [
        ([tmp_path], None, "not a run folder"),
        ([undefended, defended], None, "--out"),
        ([undefended], tmp_path, "is a folder"),
        ([undefended], tmp_path / "missing" / "page.html", "no folder"),
    ]:
        with pytest.raises(FedcoupleError, match=cause):
            write_report(runs, out)


def test_a_failed_closing_report_is_only_a_warning(copy, caplog):
    RunFolder(copy).file_of("evidence", 3).write_bytes(b"cut off")
    assert closing_report(copy) is None
    assert "000003.safetensors" in caplog.text
