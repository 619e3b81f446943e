"""The command that a report suggests does what it says."""

from pathlib import Path

import pytest
from support import command_json, drive, trials_of, write_space

from study.analysis.findings import Findings
from study.analysis.results import Results
from study.report.next_step import next_step
from study.training.interface import Score

ARMS = {"fixed": {"model": {"depth": 2}}, "looped": {"model": {"loop": {"unrolls": 2}}}}
PLAIN = {"arms": ARMS, "model": {"width": 8, "heads": 2}, "train": {"batch_size": 8, "lr": 0.01}, "eval": {"times": 1}}


def scoring(score_of):
    def tamper(job, update):
        if update.result and update.result.scores:
            update.result.scores["test/accuracy"] = Score(score_of(job.trial), 100_000, 0)
        return update

    return tamper


def clearly_apart(trial):
    return 0.6 + 0.001 * int(trial[-1]) + 0.3 * trial.startswith("looped")


def alike(trial):
    return 0.6 + 0.03 * int(trial[-1]) ** (1 + trial.startswith("looped")) % 0.2


def step_of(folder):
    return next_step(Findings(Results(folder)))


@pytest.mark.parametrize(
    ("changes", "options", "advice"),
    [
        ({"confirm": {"seeds": 4}}, {"kill_after": 3}, "Finish"),
        ({"confirm": {"seeds": 1}}, {}, "Add runs"),
        ({"confirm": {"seeds": 5}}, {"tamper": scoring(alike)}, "Narrow the intervals"),
        ({"confirm": {"seeds": 4, "target": 0.99}, "ladder": [0.5]}, {}, "Raise the budget"),
    ],
)
def test_the_command_trains_more_and_keeps_what_there_is(tmp_path, capsys, changes, options, advice):
    folder = drive(write_space(tmp_path, **PLAIN, **changes), tmp_path, **options)
    before, step = [trial for trial in trials_of(folder) if trial.finished], step_of(folder)
    assert step.advice.startswith(advice)
    command_json(capsys, "launch", *step.arguments, "--dry-run")
    flags = list(zip(step.arguments[::2], step.arguments[1::2], strict=True))
    settings = [value for flag, value in flags if flag == "--set"]
    after = trials_of(drive(Path(dict(flags)["--space"]), dict(flags)["--out"], settings))
    assert len(after) > len(before)
    assert {trial.id for trial in before} <= {trial.id for trial in after if not trial.superseded}


def test_a_clear_answer_needs_none(tmp_path):
    step = step_of(drive(write_space(tmp_path, **PLAIN, confirm={"seeds": 5}), tmp_path, tamper=scoring(clearly_apart)))
    assert step.advice.startswith("None is needed") and not step.command()


def test_a_range_is_widened_but_no_loop_is_made_a_single_pass(tmp_path, capsys):
    def fewer_unrolls_are_better(job, update):
        if update.result and "val/loss" in update.result.metrics:
            update.result.metrics["val/loss"] = float(job.assignment.config["model"]["loop"]["unrolls"])
        return scoring(clearly_apart)(job, update)

    loop = {"unrolls": {"int": [2, 4]}}
    arms = {"fixed": {"model": {"loop": loop, "tied": False}}, "looped": {"model": {"loop": loop}}}
    space = write_space(tmp_path, **PLAIN | {"arms": arms}, search={"trials_per_arm": 3, "repeats": 4})
    folder = drive(space, tmp_path, tamper=fewer_unrolls_are_better)
    assert {caveat.edge.family for caveat in Findings(Results(folder)).own_caveats if caveat.edge} == set(arms)
    step = step_of(folder)
    assert [word for word in step.arguments if word.startswith("arms.")] == [
        "arms.fixed.model.loop.unrolls={int: [1, 4]}"
    ]
    command_json(capsys, "launch", *step.arguments, "--dry-run")
