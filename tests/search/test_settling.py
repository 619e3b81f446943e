"""Studies that run until their intervals are as narrow as asked. Training is real, and the scores are planted."""

import json
import math
import random
from collections import Counter

import polars as pl
import pytest
from support import assert_mirrored, command, command_json, drive, substance, trials_of, write_space

from search_spaces.validate.space import read_space
from study import api
from study.analysis.comparisons import Comparisons
from study.analysis.results import Results
from study.analysis.widths import runs_needed, widths
from study.tracking.store import Store
from study.training.interface import Score
from tasks.errors import BadInput

SMALL = {
    "budget": {"steps": 64},
    "ladder": [0.125, 0.25, 0.5],
    "eval": {"examples": 12, "times": 1},
    "model": {"width": 4, "heads": 1},
    "train": {"batch_size": 4},
    "asha": False,
    "arms": {"old": {}, "new": {}},
    "search": {"repeats": 3},
}
SEARCHED = {"train": {"lr": {"log_uniform": [1e-3, 1e-1]}}}
COSTS = {"old": 0.4, "new": 0.18}


def space(home, confirm=(), **changes):
    confirm = {"seeds": 2, "baseline": "old", "target": 0.9, "span": 100, **dict(confirm)}
    return write_space(home, **{**SMALL, "confirm": confirm, **changes})


def planted(costs=COSTS, spread=0.0):
    """A run reaches 0.9 at its family's cost, as a share of the budget, times the luck of its seed."""

    def tamper(job, update):
        if update.result and update.result.scores:
            family, _, share = job.trial.rpartition("-c")[0].partition("-budget_")
            luck = random.Random(f"{family} {job.assignment.seed}").gauss(0, spread)
            value = 0.9 + 0.01 * (math.log(float(share or 1) / costs[family]) + luck)
            update.result.scores["test/accuracy"] = Score(value, 10**10, 0.5, 0.3, "guess")
            update.result.metrics["test/accuracy"] = value
        return update

    return tamper


def visited(folder, family, seed):
    own = (trial for trial in trials_of(folder) if trial.phase == "confirm" and trial.number == seed)
    return sorted(trial.steps / 64 for trial in own if trial.arm.partition("-budget_")[0] == family)


def scaling(folder):
    return {row["family"]: row for row in api.open_study(folder.path).scaling().iter_rows(named=True)}


def test_a_repeat_stops_at_its_first_crossing_and_costs_what_the_whole_ladder_gives(tmp_path):
    climbing = drive(space(tmp_path), tmp_path, tamper=planted(spread=0.1))
    assert visited(climbing, "new", seed=2) == [0.125, 0.25]
    assert visited(climbing, "old", seed=2) == [0.125, 0.25, 0.5]
    assert visited(climbing, "new", seed=1) == [0.125, 0.25, 1]
    whole = drive(space(tmp_path, {"span": None, "seeds": 3}), tmp_path, name="whole", tamper=planted(spread=0.1))
    assert scaling(climbing)["new"]["multiplier"] == pytest.approx(scaling(whole)["new"]["multiplier"])
    assert scaling(climbing)["new"]["repeats"] == 3
    assert api.open_study(climbing.path).comparisons()["budget_share"].to_list() == [1]


@pytest.mark.parametrize(
    ("cost", "shares", "bound"),
    [
        (3, [0.125, 0.25, 0.5, 1, 2, 4], None),
        (30, [0.125, 0.25, 0.5, 1, 2, 4, 8], "at_most"),
        (0.05, [1 / 32, 1 / 16, 0.125], None),
        (0.001, [1 / 64, 1 / 32, 1 / 16, 0.125], "at_least"),
    ],
)
def test_the_ladder_extends_itself_three_times_at_most(tmp_path, cost, shares, bound):
    folder = drive(space(tmp_path), tmp_path, tamper=planted({"old": 0.4, "new": cost}))
    assert visited(folder, "new", seed=2) == shares
    assert scaling(folder)["new"]["bound"] == bound
    assert (scaling(folder)["new"]["multiplier"] == pytest.approx(0.4 / cost)) == (bound is None)
    assert Results(folder).summary("new", "test/accuracy").seeds == 2  # not those that only climbed there


def test_the_ladder_extends_only_as_far_as_every_family_can_train(tmp_path):
    stages = {"budget": {"steps": 32}, "stages": [{}, {}]}
    assert read_space(space(tmp_path, **stages)).further_shares == [0.0625, 2, 4, 8]


def test_repeats_go_to_the_family_that_has_spent_least_until_the_span_is_reached(tmp_path, capsys):
    folder = drive(space(tmp_path, {"span": 1.8}, search={"repeats": 4}), tmp_path, tamper=planted(spread=0.4))
    rows = scaling(folder)
    assert 1.6 < rows["new"]["high"] / rows["new"]["low"] <= 1.8
    assert rows["new"]["repeats"] > 1.4 * rows["old"]["repeats"] > 1.4 * 4
    spent = Counter()
    for trial in trials_of(folder):
        spent[trial.arm.partition("-budget_")[0]] += trial.flops
    assert spent["new"] == pytest.approx(spent["old"], rel=0.2)

    [interval] = command_json(capsys, "status", folder.path)["intervals"]
    assert (interval["now"], interval["asked"]) == pytest.approx((rows["new"]["high"] / rows["new"]["low"], 1.8))
    assert "span (asked: 1.8): new 1." in " ".join(command(capsys, "status", folder.path)[1].split())


def test_it_stops_at_the_most_repeats_and_says_so(tmp_path, capsys):
    path = space(tmp_path, {"span": 1.01}, search={"repeats": 3, "max_repeats": 5})
    folder = drive(path, tmp_path, tamper=planted(spread=0.4))
    assert [row["repeats"] for row in scaling(folder).values()] == [5, 5]
    assert "stopped at search.max_repeats" in command(capsys, "report", folder.path)[1]


def test_a_width_adds_seeds_at_the_full_budget_alone(tmp_path):
    path = space(tmp_path, {"span": None, "target": None, "width": 0.008}, ladder=[0.5])
    folder = drive(path, tmp_path, tamper=planted(spread=0.4))
    row = api.open_study(folder.path).comparisons().row(0, named=True)
    assert 0.006 < row["high"] - row["low"] <= 0.008
    counts = Counter(trial.arm for trial in trials_of(folder))
    assert counts["new"] > counts["new-budget_0.5"] == 3
    assert abs(counts["new"] - counts["old"]) <= 1


def test_a_study_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    search = {"repeats": 3, "trials_per_arm": 2, "max_repeats": 6}
    path = space(tmp_path, {"span": 2}, arms={"old": SEARCHED, "new": SEARCHED}, search=search, budget={"steps": 8})
    unbroken = drive(path, tmp_path, name="unbroken", tamper=planted(spread=0.5))
    for _ in range(40):
        folder = drive(path, tmp_path, kill_after=17, tamper=planted(spread=0.5))
        if folder.snapshot().state == "finished":
            break
    assert substance(folder) == substance(unbroken)
    assert scaling(folder) == scaling(unbroken)
    assert scaling(folder)["new"]["repeats"] > 3


def test_a_span_continues_a_finished_study_as_a_further_look_and_the_forecast_is_near(tmp_path):
    scores = planted(spread=0.3)
    folder = drive(space(tmp_path, {"span": None, "seeds": 8}, search={"repeats": 8}), tmp_path, tamper=scores)
    before = trials_of(folder)
    results = Results(folder)
    narrower = 0.75 * max(width.now for width in widths(results.study, results.trials, "span"))
    needed = runs_needed(results.study, results.trials, "span", narrower, 128)
    flag = f"confirm.span={math.exp(narrower)}"
    drive(space(tmp_path, {"span": None, "seeds": 8}, search={"repeats": 8}), tmp_path, [flag], tamper=scores)
    assert trials_of(folder)[: len(before)] == before
    row = scaling(folder)["new"]
    assert row["high"] / row["low"] <= float(flag.partition("=")[2])
    assert "chosen_after_look" not in row["caveats"]
    added = sum(row["repeats"] for row in scaling(folder).values()) - 16
    assert added == pytest.approx(sum(needed.values()) - 16, rel=0.6)

    [multiplier] = Comparisons(Results(folder)).multipliers
    for launch in folder.snapshot().launches[:1]:
        with folder.ledger() as ledger:
            ledger.put_launch(launch.model_copy(update={"state": "interrupted"}))
    assert multiplier.p == pytest.approx(8 * Comparisons(Results(folder)).multipliers[0].p)


@pytest.mark.slow
def test_mlflows_winners_are_the_runs_behind_the_mean_and_not_those_that_only_climbed_there(tmp_path, capsys):
    def in_the_view(folder):
        command_json(capsys, "sync", folder.path)
        client = Store.local(tmp_path).client()
        experiment = client.get_experiment_by_name("tiny")
        [view] = [
            json.loads(json.loads(text)["state"]) for key, text in experiment.tags.items() if key.endswith(".study")
        ]
        runs = client.search_runs([experiment.experiment_id], f"{view['searchFilter']} and tags.family = 'old'")
        return sorted(run.data.tags["trial"] for run in runs)

    scores = planted({"old": 0.8, "new": 0.18})
    folder = drive(space(tmp_path), tmp_path, tamper=scores)
    assert visited(folder, "old", seed=2)[-1] == 1
    assert in_the_view(folder) == ["old-c0", "old-c1"]
    assert in_the_view(drive(space(tmp_path, {"seeds": 3}), tmp_path, tamper=scores)) == ["old-c0", "old-c1", "old-c2"]


def test_a_borrower_takes_its_donor_up_the_ladder_with_it(tmp_path):
    arms = {"new": SEARCHED, "old": {"stages": [{"borrow": {"head": {"arm": "new"}}}]}}
    folder = drive(space(tmp_path, arms=arms, search={"repeats": 3, "trials_per_arm": 2}), tmp_path, tamper=planted())
    assert folder.snapshot().trial("old-budget_0.5-c2").donors[0].trial == "new-budget_0.5-c2"
    assert scaling(folder)["new"]["multiplier"] == pytest.approx(0.4 / 0.18)


def test_a_family_whose_trials_all_fail_ends_the_study_without_an_interval(tmp_path):
    def failing(job, update):
        if job.trial.startswith("new"):
            update.result, update.error = None, "ValueError: no"
        return planted()(job, update)

    folder = drive(space(tmp_path, {"span": 1.1}), tmp_path, tamper=failing)
    assert Counter(trial.outcome for trial in trials_of(folder) if trial.arm.startswith("new")) == {"failed": 5}
    assert scaling(folder).keys() == {"old"}


def test_a_multiplier_has_the_caveats_of_the_budgets_that_it_rests_on(tmp_path):
    def deeper_is_better_at_a_quarter(job, update):
        depth = job.assignment.config["model"]["depth"]
        update.result.metrics["val/loss"] = 1 / depth if "0.25" in job.trial else abs(depth - 2)
        return planted()(job, update)

    arms = {"old": {}, "new": {"model": {"depth": {"int": [1, 3]}}}}
    path = space(tmp_path, arms=arms, search={"repeats": 3, "trials_per_arm": 3}, budget={"steps": 8})
    folder = drive(path, tmp_path, tamper=deeper_is_better_at_a_quarter)
    assert "at_range_edge" in scaling(folder)["new"]["caveats"]
    assert "at_range_edge" not in api.open_study(folder.path).comparisons()["caveats"][0]


@pytest.mark.slow
def test_every_trial_of_a_study_that_climbs_is_in_mlflow_and_the_report_shows_the_climbs(tmp_path, capsys):
    folder = drive(space(tmp_path), tmp_path, tamper=planted({"old": 3, "new": 0.05}))
    assert "The training FLOPs to first reach" in command(capsys, "report", folder.path)[1]
    assert "until it first reaches the target" in (folder.path / "report.html").read_text()
    assert pl.read_csv(folder.path / "scaling.csv")["repeats"].to_list() == [3, 3]
    command_json(capsys, "sync", folder.path)
    assert_mirrored(folder)


def test_the_dry_run_gives_the_most_and_the_estimate_a_range(tmp_path, capsys):
    flags = ["launch", "--space", space(tmp_path), "--out", tmp_path, "--dry-run", "--estimate"]
    plan = command_json(capsys, *flags)
    assert plan["arms"]["new-budget_8"]["confirm_trials"] == 64
    assert plan["seconds"] < plan["most_seconds"]


@pytest.mark.parametrize(
    ("confirm", "message"),
    [
        ({"target": None}, "needs confirm.target"),
        ({"span": 1}, "greater than 1"),
        ({"width": 5}, "lies between 0 and 1"),
    ],
)
def test_a_span_or_a_width_that_means_nothing_is_refused(tmp_path, confirm, message):
    with pytest.raises(BadInput, match=message):
        read_space(space(tmp_path, confirm))
