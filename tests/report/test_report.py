import csv
import html
import itertools
import math
import re
from dataclasses import replace

import polars as pl
import pytest
from support import answer, command, command_json, drive, report_page, trials_of, write_space

from search_spaces.spec.metrics import BUILT_IN
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.statistics import Estimate
from study.api import open_study
from study.report.by_task.collatz import by_base
from study.report.by_task.path_star import example
from study.training.interface import Score


def test_the_tables_hold_the_ledger(copied, capsys):
    result = command_json(capsys, "report", copied.path)
    trials, metrics = (pl.read_parquet(copied.path / f"{name}.parquet") for name in ("trials", "metrics"))
    summary = pl.read_csv(copied.path / "summary.csv")
    assert trials.columns[:14] == [
        *("trial", "arm", "phase", "seed", "outcome", "steps", "flops", "seconds", "parameters", "objective"),
        *("mlflow_run_id", "config_id", "config", "superseded"),
    ]
    assert metrics.columns == ["trial", "stage", "step", "flops", "metric", "value"]
    assert summary.columns[:8] == ["arm", "metric", "mean", "low", "high", "seeds", "shortcut", "shortcut_name"]
    assert trials["train.lr"].to_list() == [trial.settings["train.lr"] for trial in trials_of(copied)]
    assert trials.filter(arm="fixed")["model.loop.margin"].is_null().all()
    scores = metrics.filter(metric="test/accuracy").join(trials, on="trial")
    assert set(scores["phase"]) == {"confirm"}
    for row in summary.filter(metric="test/accuracy").iter_rows(named=True):
        assert row["mean"] == pytest.approx(scores.filter(arm=row["arm"])["value"].mean())
        assert row["mean"] == pytest.approx(result["arms"][row["arm"]]["mean"])
        assert row["low"] < row["mean"] < row["high"]
        assert row["shortcut_name"] == "stop_after_1"


def test_the_page_stands_alone_and_claims_nothing_of_untrained_models(copied):
    text = report_page(copied)
    assert not re.search(r"""(src|href)=["'](?!data:|#|figures/|tables/)|<link""", text)
    assert all((copied.path / path).exists() for path in re.findall(r'href="([^#"]+)"', text))
    assert "no clear difference between" in text
    assert " beats " not in text
    assert "is not clearly better than the best shortcut" in text
    assert "through its unroll count" in text
    assert {path.name for path in copied.path.glob("figures/arms.*")} == {"arms.svg", "arms.pdf", "arms.tex"}


def test_a_small_loss_keeps_its_digits():
    def shown(measure, *values, limits=(-math.inf, math.inf)):
        return str(
            Summary(
                None,
                "test/x",
                measure,
                replace(Estimate.with_error(values, 0), limits=limits),
                len(values),
                1,
                None,
                None,
            )
        )

    assert shown(BUILT_IN["loss"], 4.1e-4, 4.2e-4, 4.3e-4) == "0.000420 [0.000395, 0.000445]"
    assert shown(BUILT_IN["loss"], 4.1e-7, 4.2e-7, 4.3e-7) == "4.20e-07 [3.95e-07, 4.45e-07]"
    assert shown(BUILT_IN["accuracy"], 0.002, 0.004, 0.006, limits=(0, 1)) == "0.004 [0.000, 0.017]"


def test_a_name_stays_text(tmp_path, capsys):
    names = ["<b>x</b>", "=1+1", "../[red]$\\bad{$ 模型"]
    arms = {name: {"model": {"heads": 2}, "train": {"lr": 0.01}} for name in names}
    folder = drive(write_space(tmp_path, arms=arms, question="<script>alert(1)</script>"), tmp_path / "runs")
    _, out, _ = command(capsys, "report", folder.path)
    text = (folder.path / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in text
    assert "<script>alert" not in text
    assert all(name in html.unescape(text) and name in out for name in names)
    with (folder.path / "summary.csv").open(encoding="utf-8") as file:
        assert {row["arm"] for row in csv.DictReader(file)} == {names[0], "'=1+1", names[2]}
    assert len(list(folder.path.glob("checkpoints/*"))) == 6


@pytest.mark.parametrize("kill_after", [1, 12])
def test_a_study_in_progress_has_a_report(tmp_path, kill_after):
    text = report_page(drive(write_space(tmp_path), tmp_path, kill_after=kill_after))
    assert "There is no answer yet" in text
    assert "is unfinished" in text


def test_diverged_seeds_count(tmp_path):
    arms = {"a": {"model": {"heads": 2}, "train": {"lr": 1e9}}}
    folder = drive(write_space(tmp_path, arms=arms), tmp_path)
    assert len(Results(folder).headline[0].estimate.values) == 2
    assert "counted at the last finite weights: a-c0 and a-c1" in report_page(folder)


def test_a_target_that_no_run_reaches_gives_no_multiplier_and_one_that_a_shortcut_reaches_is_named(tmp_path):
    def score(job, update):
        if update.result and update.result.scores:
            update.result.scores["test/accuracy"] = Score(0.2 + 0.01 * job.assignment.seed, 1000, 0.3, 0.6, "guess")
        return update

    changes = {"model": {"width": 8}, "train": {}, "arms": {"a": {}, "b": {}}, "ladder": [0.5]}
    folder = drive(write_space(tmp_path, **changes, confirm={"seeds": 3, "target": 0.5}), tmp_path, tamper=score)
    text = report_page(folder)
    assert "no run of either reaches a test/accuracy of 0.5 within 8 steps" in text
    assert "so reaching 0.5 does not show that a model does the task" in text
    assert pl.read_csv(folder.path / "scaling.csv").select("multiplier", "low", "high").unique().rows() == [(None,) * 3]


def test_runs_of_a_study_of_loss_have_learned_if_their_loss_is_below_the_shortcuts(tmp_path):
    def score(job, update):
        if update.result and update.result.scores:
            update.result.scores["test/loss"] = Score(1.96 + 0.001 * job.assignment.seed, 10_000, 1, 2.11, "pairs")
            update.result.scores["test/accuracy"] = Score(0.3, 10_000, 0.4, 0.4, "pairs")
        return update

    changes = {"model": {"width": 8}, "train": {}, "arms": {"a": {}, "b": {}}}
    folder = drive(
        write_space(tmp_path, **changes, confirm={"seeds": 4, "metric": "test/loss"}), tmp_path, tamper=score
    )
    assert "4 of 4" in report_page(folder)
    assert not Findings(Results(folder)).of_kind("few_learned", "not_learned")


def test_a_table_shows_wrong_answers_and_inputs_as_text(tmp_path):
    rows = [f"{' '.join(word)},{' '.join(reversed(word))}" for word in itertools.product("abc<", repeat=3)]
    (tmp_path / "rows.csv").write_text("\n".join(["input,target", *rows]))
    changes = {"task": {"kind": "sequences"}, "model": {"width": 8}, "train": {"data": "rows.csv"}, "eval": {}}
    folder = drive(write_space(tmp_path, **changes, arms={"only": {}}, budget={"steps": 1}), tmp_path)
    inputs = open_study(folder.path).examples("only")["input"]
    assert set(inputs) <= {row.partition(",")[0] for row in rows}
    assert any(
        f">{html.escape(text)}<" in report_page(folder).replace("\N{NO-BREAK SPACE}", " ") for text in inputs[:1]
    )


def test_arms_that_share_a_base_are_all_shown(tmp_path):
    arms = {name: {"model": {"width": width}} for name, width in (("thin", 4), ("wide", 8))}
    settings = {"task": {"kind": "collatz"}, "model": {}, "train": {}, "eval": {"examples": 4, "times": 1}}
    path = write_space(tmp_path, **settings, arms=arms, sweep={"task.base": [8, 9]}, budget={"steps": 1})
    rows = by_base(Results(drive(path, tmp_path))).tables[0].rows
    assert [(row[0], row[1][:4]) for row in rows] == [(base, name) for base in "89" for name in arms]


def test_arms_that_train_on_other_graphs_are_drawn_on_the_same_one(tmp_path):
    arms, evaluation = {"whole": {}, "mixed": {"task": {"min_length": 3}}}, {"examples": 4, "task": {"min_length": 4}}
    settings = {"task": {"kind": "path_star", "length": 4}, "model": {"width": 4}, "train": {}, "eval": evaluation}
    figure = example(Results(drive(write_space(tmp_path, **settings, arms=arms, budget={"steps": 1}), tmp_path))).figure
    first, second = ([text.get_text() for text in axes.texts if text.get_text()] for axes in figure.axes)
    assert first == second
    assert len(first) == 7


def test_studies_side_by_side(copied, tmp_path, capsys):
    other = drive(
        write_space(tmp_path, arms={"<b>x</b>": {"model": {"heads": 2}, "train": {"lr": 0.01}, "task": {"states": 7}}}),
        tmp_path / "other",
    )
    result = command_json(capsys, "report", copied.path, other.path)
    text = (copied.path.parent / "comparison.html").read_text(encoding="utf-8")
    assert result["report"].endswith("comparison.html")
    assert "<b>" not in text
    assert "runs/tiny" in text
    assert "other/tiny" in text
    assert "not all scored on the same problems" in text
    assert all(f"{arm['mean']:.3f} [" in text for study in result["studies"] for arm in study["arms"].values())
    assert command(capsys, "report", copied.path, other.path, "--output", other.ledger_path)[0] == 2


@pytest.mark.parametrize(
    ("lead", "opening"),
    [
        (0.6, "At 8 steps, the configuration found for looped beats the configuration found for fixed:"),
        (
            0,
            "At 8 steps, there is no clear difference between the configuration found for looped "
            "and the configuration found for fixed:",
        ),
    ],
)
def test_the_answer_opens_with_one_sentence(tmp_path, lead, opening):
    def favor_looped(job, update):
        if update.result and update.result.scores:
            value = 0.3 + 0.01 * int(job.trial[-1]) + lead * job.trial.startswith("looped")
            update.result.scores["test/accuracy"] = Score(value, 1000, 0)
        return update

    space = write_space(tmp_path, search={"trials_per_arm": 1}, confirm={"seeds": 3, "baseline": "fixed"})
    assert answer(drive(space, tmp_path, tamper=favor_looped))[0].startswith(opening)


@pytest.mark.parametrize(
    "value, shortcut, said",
    [
        (0.9, 0.3, []),
        (0.3, 0.3, ["not_learned"]),
        (0.9, 1, ["shortcut_solves"]),
    ],
)
def test_the_answer_of_one_arm_says_whether_it_clears_the_shortcut(tmp_path, value, shortcut, said):
    def score(job, update):
        if update.result and update.result.scores:
            update.result.scores["test/accuracy"] = Score(value, 1000, 0.3, shortcut=shortcut, shortcut_name="guess")
        return update

    space = write_space(tmp_path, model={"width": 8}, train={}, arms={"only": {}})
    findings = Findings(Results(drive(space, tmp_path, tamper=score)))
    assert [each.kind for each in findings.all[:1]] == ["score"]
    assert [each.kind for each in findings.of_kind("not_learned", "shortcut_solves")] == said


def test_a_new_report_removes_the_last_ones_figures_and_no_file_of_a_user(copied):
    page = report_page(copied)
    for name in ("gone.svg", "mine.svg"):
        (copied.path / "figures" / name).write_text("<svg/>")
    (copied.path / "report.html").write_text(f'{page}<a href="figures/gone.svg">', encoding="utf-8")
    report_page(copied)
    assert not (copied.path / "figures" / "gone.svg").exists()
    assert (copied.path / "figures" / "mine.svg").exists()
    assert (copied.path / "figures" / "arms.svg").exists()


def test_an_example_counts_once_however_many_segments_it_stays_for(tmp_path):
    def favor_plain(job, update):
        if update.result and update.result.scores:
            update.result.scores["test/accuracy"] = Score(float(job.trial.startswith("plain")), 1000, 0)
        return update

    arms = {"plain": {}, "segments": {"train": {"segments": 8}}}
    space = write_space(tmp_path, arms=arms, model={"width": 8}, train={"batch_size": 4}, confirm={"seeds": 1})
    [note] = Findings(Results(drive(space, tmp_path, tamper=favor_plain))).of_kind("few_examples")
    assert (note["family"], note["examples"], note["its_examples"]) == ("segments", 4, 32)
