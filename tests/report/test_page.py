import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from benchmarks.reports import Size, generate
from fedcouple.defence.verdicts import Outcome, Verdict
from fedcouple.errors import FedcoupleError
from fedcouple.report import charts, matrices
from fedcouple.report.audit import audit
from fedcouple.report.page import closing_report, write_report
from fedcouple.report.record import Cost, Record
from fedcouple.runs.decisions import Action, Decision, record_decisions
from fedcouple.runs.folder import RunFolder
from fedcouple.strategies import CouplingFilter, DefendedStrategy, DPFedAvg
from tests.report.federation import CLIENTS, FLIPPERS, ROUNDS, START, run
from tests.report.pages import quick_report, rewrite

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
    return Page(quick_report(runs, out).read_text("utf-8"))


@pytest.fixture(scope="module")
def page(undefended):
    return page_of(undefended)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    names = [f"{seat:02}{AWKWARD}" for seat in range(CLIENTS)]
    classes = [f"_{c}{AWKWARD}" for c in range(10)]
    return quick_report([run(CouplingFilter, tmp_path_factory.mktemp("a"), names=names, class_names=classes)])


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


def test_an_operators_decision_is_listed_as_text(copy):
    record_decisions(
        RunFolder(copy), [Decision(action=Action.BAN, client="client-7", note="<b>stolen</b> key")]
    )
    assert "banned by the operator: <b>stolen</b> key" in page_of(copy).text


def test_the_map_holds_every_recorded_verdict(defended):
    (data,) = page_of(defended).data
    kinds, reasons = data["map"]["kinds"], data["map"]["reasons"]
    for line, cells in zip(RunFolder(defended).rounds(), data["map"]["rounds"], strict=True):
        mapped = [(data["clients"][c], kinds[k], reasons[r]) for c, k, r in np.reshape(cells, (-1, 3))]
        assert mapped == [(u["client"], u["verdict"], u["reason"]) for u in line["updates"]]


def test_a_replayed_reason_is_shown_only_in_the_round_that_it_scored(undefended):
    record, client = Record(RunFolder(undefended), ""), FLIPPERS[0]
    ban = Verdict(client, Outcome.BANNED, "the reason for the ban")
    record.audit = replace(record.audit, replay={START + 2: [replace(ban, score=9.0)], START + 3: [ban]})
    clients = matrices.clients_of(record)
    mapped = matrices.verdict_map(record, clients, 1)
    reason = mapped["reasons"].index(ban.reason)
    assert [n for n, cells in enumerate(mapped["rounds"], 1) if reason in cells[2::3]] == [START + 2]
    rows = matrices.verdict_lists(record, clients, 1)["let_in"]["rows"]
    assert [row[:2] for row in rows if row[3] == ban.reason] == [(client, f"round {START + 2}")]


def test_a_long_list_joins_like_verdicts_keeps_its_bans_and_counts_the_rest(copy, monkeypatch):
    def decide(line):
        for update in line["updates"]:
            if line["round"] in (1, 2, 3, 7):
                update.update(verdict="dropped", reason="by design")
            if (line["round"], update["client"]) == (ROUNDS, "client-11"):
                update.update(verdict="banned", reason="at last")

    rewrite(copy, decide)
    monkeypatch.setattr(matrices, "MAX_ROWS", 2)
    text = page_of(copy).text
    assert f"client-11 round {ROUNDS} banned at last client-0 rounds 1–3, 7 dropped by design" in text
    assert f"No room for {4 * (CLIENTS - 1)} more verdicts" in text


@pytest.mark.parametrize(
    ("since", "accuracy", "recall", "expected"),
    [
        (12, (0.9, 0.9, 0.9), (0.9, 0.2, 0.8), {"last": 0.8, "before": 0.9, "lowest": 0.2}),
        (12, (0.9, 0.9, 0.9), (0.9, 0.5, 0.2), {"last": 0.2, "before": 0.9}),
        (1, (0.1, 0.1, 0.9), (0.0, 0.0, 0.8), {"last": 0.8, "others": 0.75}),
        (2, (0.1, 0.2, 0.9), (0.1, 0.0, 0.8), {"last": 0.8, "others": 0.75}),
        (12, (0.6, 0.6, 0.9), (0.6, 0.5, 0.2), {"last": 0.2, "before": 0.6}),
    ],
    ids=["recovered", "lost", "from the first round", "on a young model", "lost while learning"],
)
def test_a_young_models_recall_is_not_the_attacks_cost(copy, monkeypatch, since, accuracy, recall, expected):
    def score(line):  # before the attack, during it, and at the end
        stage = (line["round"] >= since) + (line["round"] == ROUNDS)
        line.update(accuracy=accuracy[stage], recall=[0.75, recall[stage], *[0.75] * 8])

    rewrite(copy, score)
    monkeypatch.setattr(Record, "onset", since)
    assert Record(RunFolder(copy), "").costs[0] == Cost("Recall of class 1", **expected)


def test_an_attack_from_the_first_round_says_when_it_last_reached_the_model(copy, monkeypatch):
    def ban(line):
        if line["round"] >= 4:
            banned = [u | {"verdict": "banned"} for u in line["updates"] if u["client"] in FLIPPERS]
            honest = [u for u in line["updates"] if u["client"] not in FLIPPERS]
            line["updates"] = honest + banned * (line["round"] == 4)

    found = audit(RunFolder(copy))
    rewrite(copy, ban)
    monkeypatch.setattr("fedcouple.report.record.audit", lambda _: found)
    monkeypatch.setattr(Record, "onset", 1)
    monkeypatch.setattr(Record, "under_attack", dict.fromkeys(FLIPPERS, 1))
    monkeypatch.setattr("fedcouple.report.page.window_views", lambda *_: None)
    text = page_of(copy).text
    assert "kept out 4 of the 16 updates that they sent from then on, and banned all of these" in text
    assert f"The last to reach the model came in round 3 of {ROUNDS}." in text
    assert "To measure its cost, compare" in text
    assert not re.search("No round is clean|round before the attack|lowest \\d", text)


def test_stray_drops_in_a_clean_run_are_explained(tmp_path):
    path = run(DefendedStrategy, tmp_path, attack=(), rounds=4)
    assert "no accusation" not in page_of(path).text
    rewrite(path, lambda line: line["updates"][line["round"]].update(verdict="dropped", reason="odd"))
    text = page_of(path).text
    assert f"kept out 4 of the {4 * CLIENTS} updates that the audit ties to no attack. A drop alone" in text


@pytest.mark.parametrize(("noise", "seeded"), [(0.2, True), (20.0, False)])
def test_epsilon_comes_with_what_it_is_worth(tmp_path, noise, seeded):
    path = run(DPFedAvg, tmp_path, rounds=2, noise_multiplier=noise, clipping_norm=1.0)
    rewrite(path, lambda line: line["privacy"].update(nominal=seeded))
    text = page_of(path).text
    assert ("protects nobody" in text) == (noise < 1)
    assert ("Nominal means that the noise came from a seed" in text) == seeded


def test_detection_is_scored_where_the_truth_is_known(copy):
    guilty = {*FLIPPERS[1:], "client-8", "client-9"}
    rewrite(copy, lambda line: [u.update(poisoned=u["client"] in guilty) for u in line["updates"]])
    RunFolder(copy).describe(truth={"malicious": [*guilty], "attack": "x", "start": 1, "flips": [[1, 9]]})
    assert "Clients named by the audit 3 1 2 0.750 0.600" in page_of(copy).text


def test_a_run_whose_attack_the_audit_missed_is_not_drawn_as_clean(tmp_path):
    path = run(DefendedStrategy, tmp_path, attack=(), rounds=2)

    def is_red():
        record = Record(RunFolder(path), "run")
        return charts.RED in charts.comparison_chart([record], "Accuracy", [record.accuracy])

    assert not is_red()
    rewrite(path, lambda line: [u.update(poisoned=u["client"] in FLIPPERS) for u in line["updates"]])
    RunFolder(path).describe(truth={"malicious": FLIPPERS, "attack": "x", "start": 1, "flips": [[1, 9]]})
    assert is_red()


def test_names_stay_text_and_nothing_is_fetched(awkward):
    page = Page(awkward.read_text("utf-8"))
    assert f"relabelled _1{AWKWARD} as _9{AWKWARD}" in page.text
    assert f"Accuracy _1{AWKWARD} Since the attack began" in page.text  # the chart's legend
    assert page.data[0]["clients"][0] == f"00{AWKWARD}"
    assert not any(attributes.get("id") == "x" for _, attributes in page.tags)
    links = [value for _, found in page.tags for key, value in found.items() if re.search("src|href", key)]
    assert all(link.startswith("#") for link in links)
    assert str(awkward.parent) not in awkward.read_text("utf-8")


def test_one_round_without_a_head_or_an_accuracy(tmp_path):
    page = page_of(run(CouplingFilter, tmp_path, rounds=1, evaluate=None, output_layer="none"))
    assert "no output layer" in page.text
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


@pytest.mark.parametrize("kept", [[1, 2, 5, 6], []], ids=["some lines", "no line"])
def test_lost_lines_and_damaged_evidence_move_no_other_round(copy, monkeypatch, kept):
    folder = RunFolder(copy)
    found, lines = audit(folder), [line for line in folder.rounds() if line["round"] in kept]
    found = replace(found, replay={number: found.replay[number] for number in found.replay if number != 8})
    monkeypatch.setattr("fedcouple.report.record.audit", lambda _: found)
    (copy / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    folder.file_of("evidence", 8).write_bytes(b"cut off")
    (data,) = Page(quick_report([copy], views=4).read_text("utf-8")).data
    columns = data["map"]["rounds"] if kept else []
    assert [number for number, cells in enumerate(columns, 1) if cells] == kept
    assert sorted(set(data["views"]["windows"][0]["rounds"])) == [7, 9, 10, 11]


def test_a_failed_closing_report_is_only_a_warning(tmp_path, caplog):
    assert closing_report(tmp_path) is None
    assert "not a run folder" in caplog.text
