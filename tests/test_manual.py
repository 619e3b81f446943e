"""The manual's commands and links."""

import re
import shlex

import pytest
from support import ROOT, code_blocks, command_json, drive, trials_of

from study.cli.arguments import build_parser

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "mlflow" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}#{anchor}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_every_command_has_flags_that_exist():
    text = "\n".join(page.read_text(encoding="utf-8").replace("\\\n", "") for page in PAGES)
    program = r"(?:^ *|`)(?:python -m study[. ]|study )"
    lines = re.findall(program + r"((?:launch|ui|report|evaluate|replay|export) [^`#>\n]*)", text, re.MULTILINE)
    assert len(lines) > 15
    for line in lines:
        assert build_parser().parse_args(shlex.split(line))


@pytest.mark.slow
def test_the_first_pages_study_grows_by_an_arm(tmp_path, capsys):
    first, further_arm = code_blocks("start.md", "yaml")
    (space := tmp_path / "first.yaml").write_text(first)
    assert command_json(capsys, "launch", "--space", space, "--dry-run")["notices"] == []
    small = ["budget.flops=4e8", "eval.examples=8", "search.repeats=1", "confirm.seeds=1"]
    before = trials_of(drive(space, tmp_path, small))
    space.write_text(first + further_arm)
    after = trials_of(drive(space, tmp_path, small))
    assert after[: len(before)] == before
    assert {trial.arm.partition("-")[0] for trial in after[len(before) :]} == {"looped"}
