"""The exported figures and tables, in a paper of two columns."""

import re
import subprocess

import pytest
from support import command_json, drive, text_of, what_it_needs, write_space

from search_spaces.load.catalog import shipped
from study.analysis.results import Results

pytestmark = pytest.mark.services

PREAMBLE = r"""
\documentclass[twocolumn]{article}
\usepackage[letterpaper, textwidth=6.75in, textheight=9in, columnsep=0.25in]{geometry}
\usepackage[T1]{fontenc}
\usepackage{array, booktabs, graphicx}
\begin{document}
"""
COLUMN_POINTS = 3.25 * 72


def paper_of(folder, capsys):
    """The text of a paper with all that the study exports, which must fit its columns."""
    command_json(capsys, "report", folder.path)
    floats = sorted([*folder.path.glob("figures/*.tex"), *folder.path.glob("tables/*.tex")])
    body = "".join(rf"\input{{{path.relative_to(folder.path)}}}\clearpage" + "\n" for path in floats)
    (folder.path / "paper.tex").write_text(PREAMBLE + body + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], cwd=folder.path, check=True)
    log = (folder.path / "paper.log").read_text(errors="replace")
    assert re.findall(r"Overfull.*|Float too large.*|multiply defined", log) == []

    page = (folder.path / "report.html").read_text(encoding="utf-8")
    for path in floats:
        assert re.search(r"\\caption\{.{60}", path.read_text()), path
        assert f'href="{path.relative_to(folder.path)}"' in page
    drawings = list(folder.path.glob("figures/*.svg"))
    assert drawings
    for path in drawings:
        svg = path.read_text(encoding="utf-8")
        scale = COLUMN_POINTS / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        assert scale * min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg))) >= 7, path
    return text_of(folder.path / "paper.pdf")


def test_whatever_the_arms_are_called(tmp_path, capsys):
    names = ["[a] 50% & b_c", r"*\input{x} #1 $^~"]
    arms = {name: {"model": {"heads": 2}, "train": {"lr": 0.01}} for name in names}
    folder = drive(write_space(tmp_path, arms=arms), tmp_path)
    text = paper_of(folder, capsys)
    assert all(name in text for name in names)
    assert str(Results(folder).headline[0]) in text


EXPECTED = {
    "iso_flop": ["Score against training FLOPs", "The cost of reaching"],
    "recurrent_depth": ["The sizes differ", "0.437", "Hops against unrolls"],
    "continual_lego": ["Learning and forgetting", "similarity after the next experience", "Failures by operation"],
    "lego_shapes": ["Layers against heads"],
    "path_star": ["Accuracy by position", "Sampling at a temperature", "One graph", "no published sizes"],
    "collatz_transplant": ["cannot be tested at this size", "Speed-up over scratch", "untrained encoder in brackets"],
    "collatz_bases": ["Accuracy by base"],
    "loop_worth": ["The scaling law"],
    "retrofit": ["the model as it was published"],
    "looped_lm": ["a stack of separate blocks"],
    "regression": ["Error by point", "Score against the unroll count"],
    "sudoku": ["a loop with a loss on each unroll"],
}


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_space_runs_at_smoke_scale_and_gives_its_report_and_a_paper(name, tmp_path, capsys):
    folder = drive(name, tmp_path, what_it_needs(name), scale="smoke")
    results = Results(folder)
    assert {row.arm for row in results.headline} == results.space.arms.keys()
    assert {trial.outcome for trial in results.trials} <= {"completed", "pruned"}
    if name in EXPECTED:
        assert "Figure 1:" in paper_of(folder, capsys)
    else:
        command_json(capsys, "report", folder.path)
    page = (folder.path / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in EXPECTED.get(name, []))
