"""The command that a report suggests does what it says."""

import math
import random
import zlib
from pathlib import Path

import pytest
from support import command_json, drive, trials_of, write_space

from study.analysis.findings import Findings
from study.analysis.results import Results
from study.report.next_step import next_step
from study.training.interface import Score

SMALL = {
    "budget": {"steps": 16},
    "task": {"kind": "pointer", "states": 4, "max_hops": 1},
    "arms": {"fixed": {"model": {"depth": 2}}, "looped": {"model": {"loop": {"unrolls": 2}}}},
    "model": {"width": 4, "heads": 1},
    "train": {"batch_size": 2, "lr": 0.01},
    "eval": {"times": 1, "examples": 4},
    "asha": False,
    "search": {"trials_per_arm": 2},
}
SEARCHED = {"train": {"batch_size": 2, "lr": {"log_uniform": [0.001, 0.01]}}}
MOST_STEPS = 8


def planting(costs, noise=0.004, best_rate=0.003):
    """A family reaches 0.6 at its share of the full budget. A search finds the rate that is nearest to the best."""

    def tamper(job, update):
        result = update.result
        if result and "val/loss" in result.metrics:
            result.metrics["val/loss"] = 1 + abs(math.log(job.assignment.config["train"]["lr"] / best_rate))
            result.metrics["val/accuracy"] = 0.5
        if result and result.scores:
            luck = random.Random(zlib.crc32(job.trial.encode())).gauss(0, noise)
            doublings = math.log2(result.step / 16 / costs[job.trial.partition("-")[0]])
            result.scores["test/accuracy"] = Score(0.6 + 0.04 * doublings + luck, 10**7, 0)
        return update

    return tamper


def step_of(folder):
    return next_step(Findings(Results(folder)))


def weight_of(step, folder):
    """How much there is of a step's reason. It is 0 once the reason is gone."""
    kind = step.reason
    found = [each for each in Findings(Results(folder)).of_kind(kind) if each.part != "further"]
    if kind == "at_range_edge":
        return sum(each["count"] for each in found if f"arms.{each['family']}.{each['path']}" in step.command())
    if kind in ("above_the_ladder", "below_the_ladder"):  # the bound moves outwards, if no repeat leaves it
        sign = 1 if kind == "above_the_ladder" else -1
        return sum(each["count"] / each["repeats"] * each["flops"] ** (-0.01 * sign) for each in found)
    if kind in ("unclear", "cost_unclear"):
        intervals = [each.facts.get("difference") or each["ratio"] for each in found]
        return sum(interval.high - interval.low for interval in intervals)
    return sum(each["now"] if kind == "unsettled" else 1 for each in found)


def follow(folder, tamper, capsys):
    """Pastes each next step until there is none, and returns their reasons."""
    reasons = []
    while (step := step_of(folder)).arguments:
        assert len(reasons) < MOST_STEPS, reasons
        reasons.append(step.reason)
        before = [trial for trial in trials_of(folder) if trial.finished]
        weight = weight_of(step, folder)
        command_json(capsys, "launch", *step.arguments, "--dry-run")
        flags = list(zip(step.arguments[::2], step.arguments[1::2], strict=True))
        settings = [value for flag, value in flags if flag == "--set"]
        drive(Path(dict(flags)["--space"]), dict(flags)["--out"], settings, tamper=tamper)

        after = {trial.id: trial for trial in trials_of(folder)}
        trained = sum(trial.flops for trial in after.values()) - sum(trial.flops for trial in before)
        assert 0.5 <= trained / step.flops <= (math.inf if "trains at least" in step.advice else 2), step
        arms = folder.snapshot().study.contenders
        assert all(trial.arm in arms for trial in before), step
        # The confirm trials of a winner give way only to those of a better one that a longer search has found.
        gave_way = {trial.phase for trial in before if after[trial.id].superseded and not trial.superseded}
        assert gave_way <= ({"confirm"} if step.reason == "at_range_edge" else set()), step
        assert weight_of(step, folder) < weight, step
    return reasons


APART = {"fixed": 0.8, "looped": 0.3}
LADDER = {"ladder": [0.5], "confirm": {"seeds": 4, "target": 0.6}}
RATES = {"train": {"batch_size": 2, "lr": {"choice": [0.001, 0.002, 0.004]}}}


@pytest.mark.parametrize(
    ("reason", "changes", "scores"),
    [
        ("too_few_runs", {"confirm": {"seeds": 1}}, planting(APART)),
        ("unclear", {"confirm": {"seeds": 4}}, planting({"fixed": 0.5, "looped": 0.5}, noise=0.02)),
        ("one_search", {**SEARCHED, "confirm": {"seeds": 4}}, planting(APART)),
        ("above_the_ladder", LADDER, planting({"fixed": 3, "looped": 1.5})),
        ("below_the_ladder", LADDER, planting({"fixed": 0.4, "looped": 0.3})),
        (
            "at_range_edge",
            {**RATES, "search": {"trials_per_arm": 3, "repeats": 4}, "confirm": {"seeds": 4}},
            planting(APART, best_rate=0.005),
        ),
        (
            "unsettled",
            {"ladder": [0.5], "search": {"repeats": 4, "max_repeats": 4}, "confirm": {"target": 0.6, "span": 1.5}},
            planting({"fixed": 0.9, "looped": 0.6}, noise=0.015),
        ),
    ],
)
def test_each_rule_removes_or_lessens_its_reason(tmp_path, capsys, reason, changes, scores):
    folder = drive(write_space(tmp_path, **SMALL | changes), tmp_path, tamper=scores)
    assert follow(folder, scores, capsys)[0] == reason


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_next_steps_of_a_random_study_can_be_followed_to_their_end(tmp_path, capsys, seed):
    draw = random.Random(seed)
    runs = draw.choice([1, 2, 4])
    changes = {"search": {"trials_per_arm": 2}, "confirm": {"seeds": runs}, **draw.choice([{}, SEARCHED, RATES])}
    if seed % 3:
        changes |= {"ladder": [0.5], "confirm": {"seeds": runs, "target": 0.6}}
    if seed % 3 == 2:
        changes["search"] |= {"repeats": 4, "max_repeats": 4}
        changes["confirm"]["span"] = 1.6
    costs = {family: draw.choice([0.3, 0.6, 0.9, 1.6, 3]) for family in APART}
    scores = planting(costs, draw.choice([0.004, 0.015]), best_rate=draw.choice([0.002, 0.005]))
    kill_after = 3 if seed % 4 == 0 else None
    folder = drive(write_space(tmp_path, **SMALL | changes), tmp_path, tamper=scores, kill_after=kill_after)
    reasons = follow(folder, scores, capsys)
    assert not kill_after or reasons[0] == "interrupted"
    assert folder.snapshot().state == "finished"


def test_a_clear_answer_needs_none(tmp_path):
    step = step_of(drive(write_space(tmp_path, **SMALL, confirm={"seeds": 5}), tmp_path, tamper=planting(APART)))
    assert step.advice.startswith("None is needed")
    assert not step.command()


def test_a_study_that_has_added_repeats_by_itself_is_not_told_that_it_has_too_few(tmp_path):
    changes = {"ladder": [0.5], "search": {"repeats": 2}, "confirm": {"seeds": 2, "width": 1.9}}
    folder = drive(write_space(tmp_path, **SMALL | changes), tmp_path)
    assert Results(folder).headline[0].seeds > 2
    assert not Findings(Results(folder)).of_kind("too_few_runs")
    assert not step_of(folder).command()


def test_a_target_that_no_budget_is_heading_for_gets_no_command_and_is_not_called_settled(tmp_path):
    scores = planting({"fixed": 1e4, "looped": 1e4})
    step = step_of(drive(write_space(tmp_path, **SMALL | LADDER), tmp_path, tamper=scores))
    assert not step.command()
    assert step.advice.startswith("No further run is suggested")


def test_a_range_is_widened_but_no_loop_is_made_a_single_pass(tmp_path, capsys):
    def fewer_unrolls_are_better(job, update):
        planting(APART)(job, update)
        if update.result and "val/loss" in update.result.metrics:
            update.result.metrics["val/loss"] = float(job.assignment.config["model"]["loop"]["unrolls"])
        return update

    loop = {"unrolls": {"int": [2, 4]}}
    arms = {"fixed": {"model": {"loop": loop, "tied": False}}, "looped": {"model": {"loop": loop}}}
    changes = {"arms": arms, "search": {"trials_per_arm": 3, "repeats": 4}}
    folder = drive(write_space(tmp_path, **SMALL | changes), tmp_path, tamper=fewer_unrolls_are_better)
    assert {each["family"] for each in Findings(Results(folder)).of_kind("at_range_edge")} == set(arms)
    step = step_of(folder)
    assert [word for word in step.arguments if word.startswith("arms.")] == [
        "arms.fixed.model.loop.unrolls={int: [1, 4]}"
    ]
    assert "In looped it stays, as a further value cannot be built, or is another design" in step.advice
    command_json(capsys, "launch", *step.arguments, "--dry-run")


def test_widening_one_family_does_not_charge_for_another_whose_name_begins_alike(tmp_path):
    def fewer_unrolls_are_better(job, update):
        if update.result and "val/loss" in update.result.metrics:
            unrolls = job.assignment.config["model"]["loop"]["unrolls"]
            update.result.metrics["val/loss"] = float(unrolls)
        return update

    def flops_of_the_step(other_name):
        # At one unroll `tied` has no effect, so this search ends after three of its four points.
        exhausted = {"model": {"loop": {"unrolls": {"choice": [1, 2]}}, "tied": {"choice": [True, False]}}}
        arms = {"loop": {"model": {"loop": {"unrolls": {"int": [4, 6]}}}}, other_name: exhausted}
        out = tmp_path / other_name
        out.mkdir()
        space = write_space(out, **SMALL | {"arms": arms, "search": {"trials_per_arm": 5, "repeats": 3}})
        step = step_of(drive(space, out, tamper=fewer_unrolls_are_better))
        assert step.reason == "at_range_edge"
        return step.flops

    assert flops_of_the_step("loop_short") == pytest.approx(flops_of_the_step("short"))
