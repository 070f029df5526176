"""The report as a reader meets it: in Chromium, on a phone and at a desk."""

import os
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.reports import Size, generate
from fedcouple.defence.watch import WINDOW
from fedcouple.report.charts import RED
from fedcouple.runs.folder import RunFolder
from fedcouple.runs.storage import write_json
from fedcouple.strategies import CouplingFilter, DefendedStrategy
from tests.report.federation import CLIENTS, START, run
from tests.report.pages import quick_report, rewrite

PHONE, TABLET, DESK = 390, 841, 1280  # the second is the narrowest that still has the wide layout
FLAGS = ("gpu", "quic", "background-networking", "component-update", "sync")
AWKWARD = "</script><b id=x>$\\é{{1}}$&\x07 of the northern teaching hospital"
SVG = "{http://www.w3.org/2000/svg}"

REDRAWN = """() => [...document.querySelectorAll("[data-draw=map]")].every(
  (holder) => holder.firstChild.width.baseVal.value === holder.clientWidth)"""
# Each label's size on screen, and whether it lies within its figure.
LABELS = """(texts) => texts.filter((text) => text.getClientRects().length).map((text) => {
  const box = text.getBoundingClientRect(), svg = text.closest("svg").getBoundingClientRect();
  const { a, b } = text.getScreenCTM(), size = parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
  const sides = [svg.left - box.left, box.right - svg.right, svg.top - box.top, box.bottom - svg.bottom];
  return { text: text.textContent, size, over: Math.max(...sides) };
})"""
# The words of a table that are broken across lines, though short enough for a column.
BROKEN_WORDS = """(table) => {
  const walker = document.createTreeWalker(table, NodeFilter.SHOW_TEXT), range = new Range(), broken = [];
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/\\b\\w{2,10}\\b/g)) {
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS)]
        launched = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page raises an error or asks for anything but a file."""
    pages, faults = [], []

    def open_(path, width=DESK, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run(DefendedStrategy, tmp_path_factory.mktemp("runs") / "clean", attack=())


@pytest.fixture(scope="module")
def compared(browser, clean, undefended, defended):
    return quick_report([clean, undefended, defended], clean.parent / "compared.html", views=48)


@pytest.fixture(scope="module")
def awkward(browser, tmp_path_factory):
    names, classes = ([f"{at:02}{AWKWARD}" for at in range(count)] for count in (CLIENTS, 10))
    path = run(CouplingFilter, tmp_path_factory.mktemp("runs") / "awkward", names=names, class_names=classes)
    write_json(path / "confusion.json", {"round": 1, "cells": [[c, c, 20] for c in range(10)]})
    return quick_report([path])


@pytest.fixture(scope="module")
def crowded(browser, tmp_path_factory):
    return quick_report([generate(tmp_path_factory.mktemp("crowded"), Size(200, 40, 5, 40)).path])


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def menus_of(run):
    return [menu.locator(":checked").inner_text() for menu in run.locator("select").all()]


def views_of(run):
    return [run.locator(f"[data-draw={name}]").inner_html() for name in ("pca", "kmeans", "pull")]


def saved(page, figure):
    with page.expect_download() as download:
        figure.get_by_role("button").click()
    return ElementTree.parse(download.value.path()).getroot()


@pytest.mark.parametrize("report", ["compared", "awkward", "crowded"])
def test_text_is_legible_at_every_width(visit, request, report):
    page = visit(request.getfixturevalue(report))
    page.locator("details").evaluate_all("(lists) => lists.forEach((list) => (list.open = true))")
    for width in (DESK, TABLET, PHONE):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(REDRAWN)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure svg:visible").count() == page.locator("figure").count()
        labels = page.locator("svg text").evaluate_all(LABELS)
        assert min(label["size"] for label in labels) >= 10
        assert [label for label in labels if label["over"] > 2] == []
        assert [word for table in page.locator("table").all() for word in table.evaluate(BROKEN_WORDS)] == []


def test_names_stay_text_and_every_update_is_a_point(visit, awkward):
    page = visit(awkward)
    assert page.locator("#x").count() == 0
    assert f"relabelled 01{AWKWARD} as 09{AWKWARD}" in page.locator("h1").text_content()
    lines = RunFolder(awkward.parent).rounds()[START - 1 :][:WINDOW]
    assert page.locator("[data-draw=pca] circle").count() == sum(len(line["updates"]) for line in lines)


@pytest.fixture(scope="module")
def dropping(browser, tmp_path_factory):
    """A run that keeps out every update, each for a reason of its own."""

    def drop(line):
        for update in line["updates"]:
            verdict = "banned" if line["round"] == 3 else "dropped"
            update.update(verdict=verdict, reason=f"the fault of {update['client']} in {line['round']}")

    path = run(DefendedStrategy, tmp_path_factory.mktemp("dropping"), rounds=3, evaluate=None)
    rewrite(path, drop)
    return quick_report([path])


@pytest.mark.parametrize("reader", ["keyboard", "touch", "print"])
def test_every_drop_and_ban_can_be_read_without_a_mouse(visit, dropping, reader):
    expected = {
        (update["client"], f"round {line['round']}", update["verdict"], update["reason"])
        for line in RunFolder(dropping.parent).rounds()
        for update in line["updates"]
    }
    page = visit(dropping, PHONE, has_touch=True)
    rows = page.locator(".verdicts tbody tr:visible")
    assert 0 < rows.count() < len(expected)
    if reader == "keyboard":
        page.locator("figure:has([data-draw=map]) button").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    elif reader == "touch":
        page.get_by_text("More updates that were kept out").tap()
    else:
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
    read = rows.evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.innerText.trim()))"
    )
    assert expected == set(map(tuple, read))


def test_a_tap_on_a_cell_shows_its_verdict_within_the_screen(visit, compared, defended):
    page = visit(compared, PHONE, has_touch=True)
    frame = page.locator("#run-3 [data-draw=map] rect[fill=none]")
    frame.scroll_into_view_if_needed()
    box, lines = frame.bounding_box(), RunFolder(defended).rounds()
    settle(page)  # the scroll's event would hide the tip
    page.touchscreen.tap(box["x"] + box["width"] * (START - 0.5) / len(lines), box["y"] + 5)
    (update,) = [update for update in lines[START - 1]["updates"] if update["client"] == "client-0"]
    tip = page.locator("#tip")
    expect(tip).to_be_visible()
    assert tip.text_content().startswith(f"client-0, round {START}: ")
    assert tip.text_content().endswith(update["reason"])
    assert 0 <= tip.bounding_box()["x"] <= PHONE - tip.bounding_box()["width"]


def test_back_returns_to_the_chosen_menus_and_their_figures(visit, compared, awkward):
    page = visit(compared)
    run = page.locator("#run-2")
    opening = views_of(run)
    page.get_by_role("link", name="undefended").click()
    run.get_by_label("Output row").select_option(label="class 9")
    run.get_by_label("Window").select_option(label=f"Rounds {START - 5}–{START - 1}")
    run.get_by_label("Pull of").select_option(label="Clients not named")
    chosen = menus_of(run), views_of(run)
    assert all(now != before for now, before in zip(chosen[1], opening, strict=True))
    page.goto(awkward.as_uri())
    for _ in ("from another page", "from a link within the page"):
        page.go_back()
        settle(page)  # a browser restores a form after the page has loaded
        assert (menus_of(run), views_of(run)) == chosen


def test_one_menu_never_changes_another(visit, compared):
    run = visit(compared).locator("#run-2")
    run.get_by_label("Window").select_option(label=f"Rounds {START - 5}–{START - 1}")
    _, window, group = menus_of(run)
    assert group == "Named clients"
    expect(run.locator("[data-draw=pull]")).to_contain_text(f"no such update in {window.lower()}")
    run.get_by_label("Output row").select_option(label="class 5")
    assert menus_of(run) == ["class 5", window, group]
    expect(run.locator("[data-draw=pca]")).to_contain_text(f"no room for “class 5” in {window.lower()}")
    run.get_by_label("Window").select_option(label=f"Rounds {START}–{START + 4}")
    assert run.locator("[data-draw=pca] circle").count() == WINDOW * CLIENTS


def test_a_saved_figure_has_a_title_axis_names_and_a_background(visit, awkward):
    page = visit(awkward)
    components = {"First component", "Second component"}
    axes = {
        "Recall of each class": {"Round", "Recall"},
        "PCA": components,
        "KMeans": components,
        "Class pull": {"Class", "Other class"},
        "Verdicts": {"Round", "Client"},
        "Confusion matrix after round 1": {"True class", "Predicted class"},
        "λ-Coupling": {"Round", "Variance between groups"},
    }
    assert page.locator("figure h2").all_inner_texts() == list(axes)
    for figure, (title, names) in zip(page.locator("figure").all(), axes.items(), strict=True):
        svg = saved(page, figure)
        heading, subtitle, *labels = (text.text for text in svg.iter(f"{SVG}text"))
        assert heading == title
        assert subtitle.startswith("awkward")
        assert subtitle.endswith(f"rounds {START}–{START + 4}") == (title in ("PCA", "KMeans", "Class pull"))
        assert names <= set(labels)
        assert svg.find(f"{SVG}rect").attrib == {"width": "100%", "height": "100%", "fill": "#fff"}


def test_the_comparison_has_each_runs_victim_and_keeps_red_for_poison(
    visit, compared, clean, undefended, defended
):
    page = visit(compared)
    cells = page.locator("#comparison td[data-column='Recall of class 1']").all_inner_texts()
    assert cells == [
        f"{RunFolder(path).summary()['recall'][1]:.3f}" for path in (clean, undefended, defended)
    ]
    for figure in page.locator("#comparison figure").all():
        styles = [path.get_attribute("style") for path in figure.locator("[id^=legend] path").all()]
        assert [RED in style for style in styles] == [False, True, False]
        assert len(set(styles)) == 3
