"""The MLflow UI and the report, in Chromium."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import command_json, finish, offspring, start, wait_for

pytestmark = pytest.mark.services

_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        program = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser.new_page(viewport={"width": 1500, "height": 900})
        browser.close()


def test_the_report_needs_no_network(copied, page, capsys):
    command_json(capsys, "report", copied.path)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report := (copied.path / "report.html").as_uri())
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 4 and all(widths)
    assert [url for url in requests if not url.startswith("data:")] == [report]


def test_the_ui_lists_compares_draws_and_has_checkpoints(copied, page, capsys, tmp_path):
    command_json(capsys, "sync", copied.path)
    process = start("ui", "--port", "0", "--json", cwd=copied.path.parents[1])
    try:
        page.goto(link := json.loads(process.stdout.readline())["url"])
        expect(page.get_by_text("15 matching runs")).to_be_visible()
        expect(page.get_by_role("columnheader", name="test/accuracy").first).to_be_visible()
        page.screenshot(path=tmp_path / "runs.png")

        for trial in ("looped-c1", "fixed-c1"):
            row = page.locator(".ag-row", has=page.get_by_role("link", name=trial))
            row.locator("input[type=checkbox]").first.click(force=True)
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
        expect(page.get_by_text("model.loop.kind").first).to_be_visible()
        page.screenshot(path=tmp_path / "compare.png")

        page.goto(link)
        page.get_by_role("link", name="looped-c1").click()
        page.get_by_role("tab", name="Model metrics").click()
        expect(page.locator(".scatterlayer path.js-line").first).to_be_attached()
        page.screenshot(path=tmp_path / "curves.png")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("checkpoints", exact=True).first.click()
        expect(page.get_by_text("step-000000008.safetensors")).to_be_visible()
        page.screenshot(path=tmp_path / "artifacts.png")
    finally:
        process.terminate()
    finish(process, 143)
    wait_for(lambda: not offspring(process), "the server to end", seconds=10)
