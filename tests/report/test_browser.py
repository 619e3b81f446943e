"""The MLflow UI and the report, in Chromium."""

import base64
import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright
from support import TINY, command_json, drive, finish, offspring, start, wait_for, write_space

from study import cli
from study.analysis.results import Results
from study.report.answer import answer
from study.tracking.store import Store
from study.tracking.viewer import serve

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("browser")]

_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
QUESTION = "Is <b>this</b> a [link](http://127.0.0.1/x), or *text*?"


@pytest.fixture
def page():
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser.new_page(viewport={"width": 1800, "height": 950})
        browser.close()


@pytest.fixture(scope="module")
def laddered(tmp_path_factory):
    """A study of more runs than MLflow loads at once, with its report."""
    home = tmp_path_factory.mktemp("laddered")
    arms = {**TINY["arms"], "deep": {"model": {"depth": 3}}}
    search = {"trials_per_arm": 5, "startup_trials": 2, "repeats": 3}
    space = write_space(home, question=QUESTION, arms=arms, ladder=[0.5], search=search, confirm={"seeds": 3})
    folder = drive(space, home / "runs")
    assert cli.main(["report", str(folder.path)]) == 0
    return folder


@pytest.fixture(scope="module")
def link(laddered):
    """The study is on a server of its own, as a team's is."""
    (home := laddered.path.parents[1] / "server").mkdir()
    with serve(Store.local(home), 0) as (address, _):
        assert cli.main(["sync", str(laddered.path), "--tracking-uri", address]) == 0
        url = json.loads(finish(start("ui", laddered.path, "--json")).out)["url"]
        assert url.startswith(f"{address}/#/")
        yield url


def follow(page, link, name):
    """Opens the experiment's description, and gives the tab that one of its links opens."""
    page.goto(link)
    page.locator("[data-component-id='mlflow.experiment.metadata_editor.expand_button']").click()
    with page.expect_popup() as opened:
        page.get_by_role("link", name=name, exact=True).click()
    return opened.value


def traces(page, chart):
    """What Plotly has drawn in the chart with this number."""
    plot = page.locator(".js-plotly-plot").nth(chart)
    expect(plot.locator(".scatterlayer .trace").first).to_be_attached()
    return plot.evaluate("plot => plot.data")


def test_the_link_opens_on_the_verdict_and_each_arms_winners(laddered, link, page):
    results = Results(laddered)
    page.goto(link)
    expect(page.get_by_text(answer(results)[0])).to_be_in_viewport()
    expect(page.get_by_text("9 matching runs")).to_be_visible()
    for name in ("test/accuracy", "train.lr"):
        expect(page.get_by_role("columnheader", name=name).first).to_be_in_viewport()
    for row in results.standings.values():
        expect(page.get_by_text(f"Group: {row.arm}")).to_be_in_viewport()
        trial = row.scored[0]
        name = page.locator(".ag-row", has=page.get_by_role("link", name=trial.id)).first
        cells = page.locator(f".ag-row[row-id='{name.get_attribute('row-id')}']")
        expect(cells.get_by_text(str(trial.settings["train.lr"]))).to_be_in_viewport()
        expect(cells.locator("[col-id*='test/accuracy']")).to_contain_text(str(trial.scores["test/accuracy"].value)[:5])
    assert page.get_by_text(QUESTION).count() == 1 and page.get_by_role("link", name="link", exact=True).count() == 0


def test_the_curves_show_every_arm_over_flops_in_its_own_color(laddered, link, page):
    page = follow(page, link, "Curves")
    expect(page.locator(".js-plotly-plot").first.locator("path.js-line")).to_have_count(18)  # raw and smoothed
    lines = {trace["name"].split()[0]: trace for trace in traces(page, 0) if trace.get("name")}
    confirmed = [trial for row in Results(laddered).standings.values() for trial in row.scored]
    assert {name: line["x"][-1] for name, line in lines.items()} == {trial.id: trial.flops for trial in confirmed}
    colors = {(name.partition("-")[0], line["marker"]["color"][:7]) for name, line in lines.items()}
    assert colors == {("fixed", "#0072B2"), ("looped", "#D55E00"), ("deep", "#009E73")}


@pytest.mark.parametrize(("view", "outcome"), [("Finished", "completed"), ("Stopped", "pruned")])
def test_stopped_trials_are_plotted_apart_from_finished_ones(laddered, link, page, view, outcome):
    searched = [trial for row in Results(laddered).standings.values() for trial in row.search]
    expected = sorted((trial.settings["train.lr"], trial.objective) for trial in searched if trial.outcome == outcome)
    page = follow(page, link, f"{view} search trials")
    expect(page.get_by_text(f"{len(expected)} matching runs")).to_be_visible()
    [points] = traces(page, 1)
    assert expected and sorted(zip(map(float, points["x"]), points["y"], strict=True)) == expected


def test_the_models_page_has_each_winner_under_its_arms_name(link, page):
    page.goto(link)
    page.get_by_role("link", name="Models", exact=True).click()
    for name in ("fixed", "looped", "deep", "looped-budget_0_5"):
        expect(page.get_by_role("link", name=name, exact=True)).to_be_visible()


def test_the_reports_links_work_among_the_artifacts(link, page):
    page = follow(page, link, "Report")
    report = page.frame_locator("iframe")
    heading = report.get_by_role("heading", name="How to run it again")
    expect(heading).not_to_be_in_viewport()
    report.get_by_role("link", name="How to run it again").click()
    expect(heading).to_be_in_viewport()


def test_the_ui_of_a_local_store_compares_draws_and_has_checkpoints(copied, page, capsys):
    command_json(capsys, "sync", copied.path)
    process = start("ui", "--port", "0", "--json", cwd=copied.path.parents[1])
    try:
        page.goto(link := json.loads(process.stdout.readline())["url"])
        for trial in ("looped-c1", "fixed-c1"):
            row = page.locator(".ag-row", has=page.get_by_role("link", name=trial))
            row.locator("input[type=checkbox]").first.click(force=True)
        page.get_by_role("button", name="Compare", exact=True).click()
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
        expect(page.get_by_text("model.loop.kind").first).to_be_visible()

        page.goto(link)
        page.get_by_role("link", name="looped-c1").click()
        page.get_by_role("tab", name="Model metrics").click()
        expect(page.locator(".scatterlayer path.js-line").first).to_be_attached()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("checkpoints", exact=True).first.click()
        expect(page.get_by_text("step-000000008.safetensors")).to_be_visible()

        page.goto(link.replace("Key=study", "Key=trials"))
        expect(page.get_by_text("15 matching runs")).to_be_visible()
    finally:
        process.terminate()
    finish(process, 143)
    wait_for(lambda: not offspring(process), "the server to end", seconds=10)


def test_the_report_needs_no_network(laddered, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report := (laddered.path / "report.html").as_uri())
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 5 and all(widths)
    assert [url for url in requests if not url.startswith("data:")] == [report]


@pytest.mark.parametrize(("width", "height"), [(390, 844), (1280, 900)])
def test_the_first_screen_has_the_answer_and_all_figures_can_be_read(laddered, page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto((laddered.path / "report.html").as_uri())
    expect(page.get_by_text(answer(Results(laddered))[0])).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("img").first).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("listitem").first).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for source, shown in page.evaluate("[...document.images].map(image => [image.currentSrc, image.width])"):
        svg = base64.b64decode(source.partition(",")[2]).decode()
        drawn = float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        smallest = min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg)))
        assert smallest * shown / drawn >= 10


def text_of(pdf):
    return subprocess.run(["pdftotext", "-layout", pdf, "-"], capture_output=True, text=True, check=True).stdout


def test_a_printed_report_has_its_closed_sections_and_no_heading_at_a_pages_end(laddered, page, tmp_path):
    page.goto((laddered.path / "report.html").as_uri())
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = text_of(tmp_path / "report.pdf")
    assert "trials_per_arm: 5" in text and "test/cycle_hops_5/loss" in text
    headings = set(page.locator("h2, h3, summary").all_inner_texts())
    last_lines = {sheet.strip().rpartition("\n")[2].strip() for sheet in text.split("\f")}
    assert len(last_lines) > 4 and not last_lines & headings
    assert page.locator("details[open]").count() == 0


def test_the_tables_compile_with_latex_whatever_the_arms_are_called(tmp_path, capsys):
    names = ["[a] 50% & b_c", r"*\input{x} #1 $^~"]
    arms = {name: {"model": {"heads": 2}, "train": {"lr": 0.01}} for name in names}
    folder = drive(write_space(tmp_path, arms=arms), tmp_path)
    command_json(capsys, "report", folder.path)
    tables = sorted(folder.path.glob("tables/*.tex"))
    body = "\n\n".join(rf"\input{{{path}}}" for path in tables)
    start_of_page = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(start_of_page + body + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], cwd=tmp_path, check=True)
    text = text_of(tmp_path / "paper.pdf")
    assert {"arms.tex", "arms_2.tex", "cost.tex"} <= {path.name for path in tables}
    assert all(name in text for name in names) and str(Results(folder).headline[0]) in text
