"""The MLflow UI and the report, in Chromium."""

import base64
import json
import os
import re
import shutil
import signal
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from clusters import team_server
from playwright.sync_api import expect, sync_playwright
from support import (
    TINY,
    answer,
    command_json,
    drive,
    finish,
    free_port,
    offspring,
    start,
    text_of,
    trials_of,
    wait_for,
    write_space,
)

from study import cli
from study.analysis.results import Results
from study.record.folder import Folder

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("browser")]

_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PASSWORD = "a-password-for-the-tests"
QUESTION = "Is <b>this</b> a [link](http://127.0.0.1/x), or *text*?"


@pytest.fixture
def page():
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        signed_in = {"username": "admin", "password": PASSWORD}
        yield browser.new_page(viewport={"width": 1800, "height": 950}, http_credentials=signed_in)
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
def server():
    """The address of a team's server, as `make server` starts it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        Path(home).chmod(0o755)  # under root, PostgreSQL runs as another user
        (data := Path(home, "data")).mkdir()
        (data / "admin-password").write_text(PASSWORD)
        patch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
        patch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        daemon = team_server(data, port := free_port(), "--workers", "1")
        try:
            daemon.await_text("Ready")
            yield f"http://127.0.0.1:{port}"
        finally:
            daemon.stop()


def link_of(folder):
    return json.loads(finish(start("ui", folder.path, "--json")).out)["url"]


@pytest.fixture(scope="module")
def link(laddered, server):
    assert cli.main(["sync", str(laddered.path), "--tracking-uri", server]) == 0
    url = link_of(laddered)
    assert url.startswith(f"{server}/#/")
    return url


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
    expect(page.get_by_text(answer(results.folder)[0])).to_be_in_viewport()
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
    assert page.get_by_text(QUESTION).count() == 1
    assert page.get_by_role("link", name="link", exact=True).count() == 0


def test_no_number_is_cut_off_and_the_sidebar_is_that_for_training(link, page):
    page.goto(link)
    cells = page.locator(".ag-row [col-id*='val/loss']")
    expect(cells.filter(has_text=re.compile(r"\d")).first).to_be_visible()
    is_cut = "cell => [...cell.querySelectorAll('*')].some(part => part.scrollWidth > part.clientWidth + 1)"
    assert not any(cell.evaluate(is_cut) for cell in cells.all())
    expect(page.get_by_role("link", name="Runs", exact=True)).to_be_visible()
    assert page.get_by_role("link", name="Judges", exact=True).count() == 0


def test_the_views_work_while_a_study_runs(server, page, tmp_path):
    space = write_space(tmp_path, "running", budget={"steps": 100_000}, eval={"times": 500, "examples": 8})
    process = start("launch", "--space", space, "--out", tmp_path, "--tracking-uri", server, "--max-concurrent", "1")
    try:
        folder = Folder(tmp_path / "running")

        def is_mirrored():
            with folder.ledger() as ledger:
                return ledger.evaluations() and len(ledger.run_ids()) > 1

        wait_for(lambda: trials_of(folder) and is_mirrored(), "a trial in MLflow", process=process)
        page.goto(link_of(folder))
        expect(page.get_by_role("link", name="fixed-s000")).to_be_visible()
    finally:
        process.terminate()
    finish(process, 143)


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
    assert expected
    assert sorted(zip(map(float, points["x"]), points["y"], strict=True)) == expected


def test_the_search_trials_that_are_loaded_first_are_not_the_best_ones(laddered, link, page):
    page = follow(page, link, "Finished search trials")
    expect(page.get_by_text("Sort: shuffled")).to_be_visible()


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
    page.get_by_text("figures", exact=True).first.click()
    expect(page.get_by_text("arms.pdf", exact=True)).to_be_visible()


def test_the_ui_of_a_local_store_compares_draws_and_has_checkpoints(copied, page, capsys):
    command_json(capsys, "sync", copied.path)
    as_in_a_terminal = ["env", "--default-signal=HUP"]  # the tests may run under nohup
    process = start("ui", "--port", "0", "--json", cwd=copied.path.parents[1], prefix=as_in_a_terminal)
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

        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(link.partition("?")[0] + "api/2.0/mlflow/experiments/get?experiment_id=0")
    finally:
        process.send_signal(signal.SIGHUP)  # the terminal is closed
    process.communicate(timeout=30)
    wait_for(lambda: not offspring(process), "the server to end", seconds=10)


def test_the_report_needs_no_network(laddered, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report := (laddered.path / "report.html").as_uri())
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 5
    assert all(widths)
    assert [url for url in requests if not url.startswith("data:")] == [report]


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize(("width", "height"), [(390, 844), (1280, 900)])
def test_the_first_screen_has_the_answer_and_all_can_be_read_without_swiping(laddered, page, width, height, scheme):
    page.set_viewport_size({"width": width, "height": height})
    page.emulate_media(color_scheme=scheme)
    page.goto((laddered.path / "report.html").as_uri())
    assert page.title() == QUESTION
    for part in ("h1", ".task", ".answer", ".next"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.locator(".answer li").all_inner_texts() == answer(laddered)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.querySelectorAll('.wide')].every(box => box.scrollWidth <= box.clientWidth)")
    shown_images = (
        "[...document.images].filter(image => image.checkVisibility()).map(image => [image.src, image.width])"
    )
    for source, shown in page.evaluate(shown_images):
        svg = base64.b64decode(source.partition(",")[2]).decode()
        drawn = float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        smallest = min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg)))
        assert smallest * shown / drawn >= 10


def test_a_printed_report_has_its_closed_sections_and_no_heading_at_a_pages_end(laddered, page, tmp_path):
    page.goto((laddered.path / "report.html").as_uri())
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = text_of(tmp_path / "report.pdf")
    closed = page.locator("details td").all_text_contents()
    assert closed
    assert all(cell.split()[0] in text for cell in closed)
    headings = set(page.locator("h2, h3, summary").all_inner_texts())
    last_lines = {sheet.strip().rpartition("\n")[2].strip() for sheet in text.split("\f")}
    assert len(last_lines) > 3
    assert not last_lines & headings
    assert page.locator("details[open]").count() == 0
