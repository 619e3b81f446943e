"""Ladders, repeated searches, and what a study says of its verdicts. Training is real, and some scores are planted."""

import math
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from support import (
    ROOT,
    answer,
    assert_mirrored,
    command,
    command_json,
    drive,
    statements,
    study,
    substance,
    trials_of,
    write_space,
)

from search_spaces.validate.space import read_space
from study import api
from study.analysis.findings import Findings
from study.analysis.forecast import Forecast
from study.analysis.learning import learned
from study.analysis.results import Results
from study.record.standings import share_done, standings
from study.search.importance import importances
from study.session.options import Options
from study.training.interface import Score
from tasks.errors import BadInput

SMALL = {
    "budget": {"steps": 4},
    "eval": {"examples": 12, "times": 1},
    "model": {"width": 4, "heads": 1},
    "train": {"batch_size": 4},
    "asha": False,
}
SEARCHED = {"train": {"lr": {"log_uniform": [1e-3, 1e-1]}}}


def small_space(home, arms, **changes):
    return write_space(home, **{**SMALL, "arms": arms, "search": {"trials_per_arm": 2}, **changes})


def planting(accuracy, examples=10_000):
    """Gives each confirm trial the test accuracy `accuracy(arm, seed)`, where the best shortcut has 0.3."""

    def tamper(job, update):
        if update.result and update.result.scores:
            value = accuracy(job.trial.rpartition("-c")[0], job.assignment.seed)
            update.result.scores.pop("test/accuracy")
            if value is not None:
                update.result.scores["test/accuracy"] = Score(value, examples, 0.5, 0.3, "guess")
        return update

    return tamper


def comparisons(folder):
    return {row["arm"]: row for row in api.open_study(folder.path).comparisons().iter_rows(named=True)}


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    home = tmp_path_factory.mktemp("repeated")
    return drive(write_space(home), home, ["search.repeats=3", "confirm.seeds=4", "ladder=[0.5]"])


def test_the_first_search_at_the_full_budget_is_the_study_without_repeats_or_ladder(repeated, finished):
    def first_search(folder):
        return [trial for trial in substance(folder)[0] if trial[0].startswith(("fixed-s", "looped-s", "fixed-c0"))]

    assert first_search(repeated) == first_search(finished)


def test_each_search_is_independent_and_has_its_own_winner_confirmed(repeated):
    trials = trials_of(repeated)
    assert {"looped-r2-s004", "looped-budget_0.5-r1-s000", "fixed-budget_0.5-c3"} < {trial.id for trial in trials}
    searching = [trial for trial in trials if trial.phase == "search"]
    assert len({trial.seed for trial in searching}) == len({trial.config_id for trial in searching}) == 2 * 2 * 3 * 5
    for confirm in (trial for trial in trials if trial.phase == "confirm"):
        own = [trial for trial in searching if (trial.arm, trial.search) == (confirm.arm, confirm.search)]
        assert [trial.outcome for trial in own[:2]] == ["completed"] * 2  # as its rungs began empty
        best = min((trial for trial in own if trial.outcome == "completed"), key=lambda trial: trial.objective)
        assert (confirm.search, confirm.seed, confirm.config) == (confirm.number % 3, confirm.number, best.config)
        assert confirm.steps == (4 if "budget" in confirm.arm else 8)
    first_score = max(index for index, trial in enumerate(trials) if trial.id.endswith("-c0"))
    assert all(trial.search == 0 for trial in trials[:first_score])


@pytest.mark.slow
def test_the_tables_and_mlflow_know_families_shares_and_searches(repeated, tmp_path, capsys):
    folder = type(repeated)(shutil.copytree(repeated.path, tmp_path / "tiny"))
    command_json(capsys, "sync", folder.path)
    assert assert_mirrored(folder)["looped-budget_0.5-r1-s000"].data.tags.items() > {
        ("family", "looped"),
        ("budget_share", "0.5"),
        ("search", "1"),
    }
    found = api.open_study(folder.path)
    trial = found.trials().filter(trial="looped-budget_0.5-c2")
    assert trial.select("family", "budget_share", "search").row(0) == ("looped", 0.5, 2)
    scores = [folder.snapshot().trial(f"fixed-budget_0.5-c{n}").scores["test/loss"].value for n in range(4)]
    row = found.summary().filter(arm="fixed-budget_0.5", metric="test/loss").row(0, named=True)
    assert (row["seeds"], row["family"], row["budget_share"]) == (4, "fixed", 0.5)
    assert row["mean"] == pytest.approx(((scores[0] + scores[3]) / 2 + scores[1] + scores[2]) / 3)
    assert found.comparisons().equals(pl.read_csv(folder.path / "verdicts.csv"))
    assert found.comparisons().select("budget_share", "scope").rows() == [(1, "designs"), (0.5, "designs")]
    assert command_json(capsys, "replay", folder.path, "looped-budget_0.5")["identical"]


def test_the_answer_names_a_finding_that_holds_only_at_a_smaller_budget(tmp_path):
    space = small_space(tmp_path, {"a": {}, "b": {}}, ladder=[0.25, 0.5], confirm={"seeds": 4, "baseline": "a"})
    scores = planting(lambda arm, seed: 0.5 + 0.01 * seed + 0.3 * (arm == "b-budget_0.25"))
    said = statements(drive(space, tmp_path, tamper=scores))
    assert said[0].startswith("At 4 steps, there is no clear difference between b and a")
    assert [text.partition(":")[0] for text in said if " beats " in text] == ["At 1 step, b beats a"]


def test_a_run_that_is_above_the_shortcut_only_by_the_luck_of_both_has_not_learned(tmp_path):
    space = small_space(tmp_path, {"a": {}}, confirm={"seeds": 2})
    scores = planting(lambda arm, seed: [0.312, 0.33][seed])  # the standard error of each is 0.0046
    results = Results(drive(space, tmp_path, tamper=scores))
    assert learned(results, results.runs("a")) == (1, 2)


def test_an_arm_that_learns_its_range_and_always_fails_beyond_it_is_not_called_unlucky(tmp_path):
    trained = {"steady": [1, 1, 1], "lucky": [1, 1, 1], "untrained": [0.3, 0.3, 0.3]}
    beyond = {"steady": [0.3, 0.3, 0.3], "lucky": [1, 0.3, 0.3], "untrained": [0.3, 0.3, 0.3]}
    metric = "test/function_hops_9/accuracy"

    def scores(job, update):
        if update.result and update.result.scores:
            arm = job.trial.rpartition("-c")[0]
            update.result.scores[metric] = Score(beyond[arm][job.assignment.seed], 10_000, 0.5, 0.3, "guess")
            update.result.metrics["val/accuracy"] = trained[arm][job.assignment.seed]
        return update

    evaluation = {"examples": 99, "times": 1, "test": [{"hops": 9}]}
    space = small_space(tmp_path, {arm: {} for arm in trained}, eval=evaluation, confirm={"seeds": 3, "metric": metric})
    findings = Findings(Results(drive(space, tmp_path, tamper=scores)))
    assert {each["family"]: each["learners"] for each in findings.of_kind("few_learned")} == {
        "lucky": 1,
        "untrained": 0,
    }
    assert "steady" in [each["family"] for each in findings.of_kind("not_carried_over")]
    assert [each["family"] for each in findings.of_kind("not_learned_on_validation")] == ["untrained"]


def test_importance_goes_to_the_setting_that_decides_and_a_lone_setting_has_none(tmp_path):
    def the_rate_decides(job, update):
        update.result.metrics["val/loss"] = job.assignment.config["train"]["lr"]
        return update

    both = {"train": {**SEARCHED["train"], "weight_decay": {"uniform": [0, 0.1]}}}
    search = {"trials_per_arm": 16, "sampler": "random"}
    space = small_space(tmp_path, {"both": both, "lone": SEARCHED}, search=search, confirm={"seeds": 1})
    results = Results(drive(space, tmp_path, tamper=the_rate_decides))
    shares = {
        arm: importances(results.study, arm, standing.search, results.snapshot.files)
        for arm, standing in results.standings.items()
    }
    assert shares["both"]["train.lr"] > 2 * shares["both"]["train.weight_decay"]
    assert shares["lone"] == {}


@pytest.mark.slow
def test_a_study_with_repeats_and_a_ladder_ends_the_same_across_kills(repeated, tmp_path):
    flags = ["search.repeats=3", "confirm.seeds=4", "ladder=[0.5]"]
    for _ in range(30):
        folder = drive(write_space(tmp_path), tmp_path, flags, kill_after=23)
        if folder.snapshot().state == "finished":
            break
    assert substance(folder) == substance(repeated)


def test_repeats_and_shares_can_be_added_and_no_seed_changes_its_search(copied, tmp_path):
    before = trials_of(copied)
    drive(write_space(tmp_path), copied.path.parent, ["search.repeats=3", "ladder=[2]"])
    after = trials_of(copied)
    assert after[: len(before)] == before
    for arm in ("fixed", "fixed-budget_2"):
        assert [trial.search for trial in after if (trial.arm, trial.phase) == (arm, "confirm")] == [0, 0, 1, 2]


def test_a_search_whose_trials_all_diverged_still_counts(tmp_path):
    space = small_space(tmp_path, {"a": {"train": {"lr": {"choice": [1e12, 0.01]}}}})
    folder = drive(space, tmp_path, ["search.trials_per_arm=1", "search.repeats=6"])
    outcomes = {(trial.search, trial.outcome) for trial in trials_of(folder)}
    assert len(outcomes) == 6
    assert {outcome for _, outcome in outcomes} == {"completed", "diverged"}
    assert len(Results(folder).headline[0].estimate.values) == 6


def test_progress_and_the_time_left_weigh_a_trial_by_its_budget(tmp_path):
    folder = drive(small_space(tmp_path, {"only": {}}, ladder=[0.25], confirm={"seeds": 2}), tmp_path)
    timed = {"seconds": 8.0, "created": 1.0, "ended": 9.0}
    at_full_budget = [trial.model_copy(update=timed) for trial in trials_of(folder) if trial.arm == "only"]
    rows = standings(folder.snapshot().study, at_full_budget)
    assert share_done(rows) == 0.8
    assert Forecast(folder.snapshot().study, at_full_budget, lambda trial: trial.seconds).planned() == 4


def test_a_borrower_takes_from_its_donor_at_the_same_share_and_search(tmp_path):
    arms = {"donor": SEARCHED, "borrower": {**SEARCHED, "stages": [{"borrow": {"head": {"arm": "donor"}}}]}}
    folder = drive(small_space(tmp_path, arms), tmp_path, ["search.repeats=2", "confirm.seeds=3", "ladder=[0.5]"])
    donors = {trial.id: trial.donors[0].trial for trial in trials_of(folder) if trial.donors}
    assert donors["borrower-r1-s001"] == "donor-c1"
    assert donors["borrower-budget_0.5-s000"] == "donor-budget_0.5-c0"
    assert donors["borrower-budget_0.5-c2"] == "donor-budget_0.5-c2"
    assert all("shared_donor" in row["caveats"] for row in comparisons(folder).values())


def test_a_donor_that_was_searched_once_limits_its_borrowers_scope(tmp_path):
    arms = {"donor": SEARCHED, "plain": {}, "borrower": {"stages": [{"borrow": {"head": {"arm": "donor"}}}]}}
    folder = drive(small_space(tmp_path, arms, confirm={"seeds": 1, "pairs": [["borrower", "plain"]]}), tmp_path)
    assert [row["scope"] for row in comparisons(folder).values()] == ["configurations"]


def test_a_share_multiplies_the_arms_own_budget_and_drops_what_holds_at_the_full_one(tmp_path):
    arms = {"a": {"budget": {"times": 5}, "constraints": {"steps": {"min": 20}}, "sweep": {"model.depth": [1, 2]}}}
    valid = read_space(small_space(tmp_path, arms, ladder=[0.25, 3]))
    steps = {arm: found.configs[0].steps for arm, found in valid.configs_by_arm.items() if "depth_2" in arm}
    assert steps == {"a-depth_2": 20, "a-depth_2-budget_0.25": 5, "a-depth_2-budget_3": 60}
    for name, flag in (("a-budget_0.5", "ladder=[0.5]"), ("a-r1", "search.repeats=2")):
        with pytest.raises(BadInput, match=f"needs the name of the arm {name}"):
            read_space(small_space(tmp_path, {"a": {}, name: {}}), settings=[flag])


def test_a_planted_multiplier_opens_the_report(tmp_path, capsys):
    def accuracy(arm, seed):
        family, _, share = arm.partition("-budget_")
        cost = {"new": 0.2, "old": 0.6}[family] * 1.1 ** (seed - 2)
        return 0.9 + 0.02 * math.log2(float(share or 1) / cost)

    confirm = {"seeds": 5, "baseline": "old", "target": 0.9}
    space = small_space(tmp_path, {"old": {}, "new": {}}, budget={"steps": 8}, ladder=[0.125, 0.5], confirm=confirm)
    folder = drive(space, tmp_path, tamper=planting(accuracy, examples=10**12))
    sentence = (
        "new is cheaper than old. To first reach a test/accuracy of 0.9, old needs 3.00 [2.41, 3.74] times the FLOPs "
        "of new (p = 0.002)."
    )
    assert answer(folder)[0] == sentence
    assert sentence in command(capsys, "report", folder.path)[1]
    new, old = pl.read_csv(folder.path / "scaling.csv").iter_rows(named=True)
    assert (new["family"], new["reference"], new["bound"], old["family"]) == ("new", "old", None, "old")
    assert (new["multiplier"], new["flops"]) == pytest.approx((3, 0.2 * folder.snapshot().trial("new").flops))
    assert old["flops"] == pytest.approx(3 * new["flops"])


def test_each_finished_launch_that_adds_seeds_is_a_look(tmp_path):
    space = small_space(tmp_path, {"a": {}, "b": {}})
    scores = planting(lambda arm, seed: 0.5 + 0.05 * (arm == "a") + 0.01 * seed)
    at_once = drive(space, tmp_path, ["confirm.seeds=8"], name="at_once", tamper=scores)
    drive(space, tmp_path, ["confirm.seeds=3"], tamper=scores)
    drive(space, tmp_path, ["confirm.seeds=3"], tamper=scores)  # which adds nothing
    drive(space, tmp_path, ["confirm.seeds=5"], tamper=scores, kill_after=3)  # which does not finish
    folder = drive(space, tmp_path, ["confirm.seeds=8"], tamper=scores)
    assert comparisons(folder)["b"]["p"] == pytest.approx(comparisons(at_once)["b"]["p"] * 0.04 / 0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "code", "advice"),
    [
        ([0.5, 0.52, 0.54], "", ""),
        ([0.3, 0.3, 0.32], "few_learned", "In a at 4 steps, 1 of 3 runs"),
        ([0.5, 0.51, 0.95], "split_seeds", "the runs of a fall into two groups"),
        ([1, 1, 0.999], "saturated", "at a smaller budget"),
    ],
)
def test_a_caveat_shows_in_the_table_the_terminal_and_the_report(tmp_path, capsys, scores, code, advice):
    space = small_space(tmp_path, {"a": {}, "b": {}}, confirm={"seeds": 3, "baseline": "b"})
    folder = drive(space, tmp_path, tamper=planting(lambda _, seed: scores[seed]))
    assert (comparisons(folder)["a"]["caveats"], comparisons(folder)["a"]["scope"]) == (code, "designs")
    out = command(capsys, "report", folder.path)[1]
    assert advice in out
    assert advice in (folder.path / "report.html").read_text()
    assert ("Caveat:" in out) == bool(code)


@pytest.mark.parametrize(("end", "rising"), [(0.9, ";still_rising"), (1, "")])
def test_one_search_at_a_ranges_edge_and_still_rising_is_only_about_configurations(tmp_path, end, rising):
    def deeper_is_better(job, update):
        update.result.metrics["val/loss"] = 1 / job.assignment.config["model"]["depth"]
        update.result.metrics["val/accuracy"] = end * update.result.progress
        return planting(lambda *_: 0.6)(job, update)

    arms = {"a": {"model": {"depth": {"int": [1, 2]}}}, "b": {}}
    space = small_space(tmp_path, arms, eval={"examples": 99, "times": 4}, confirm={"seeds": 2, "baseline": "b"})
    folder = drive(space, tmp_path, tamper=deeper_is_better)
    row = comparisons(folder)["a"]
    assert (row["scope"], row["caveats"]) == ("configurations", "one_search;at_range_edge" + rising)
    text = " ".join(statements(folder))
    assert "There is one search of a." in text
    assert "In a at 4 steps, 1 of 1 winner had the highest model.depth" in text


def test_a_margin_chosen_after_a_look_is_owned_up_to_and_equivalence_states_its_limit(tmp_path):
    space = small_space(tmp_path, {"a": {}, "b": {}}, confirm={"seeds": 5, "baseline": "b"})
    drive(space, tmp_path, tamper=planting(lambda _, seed: 0.8 + 0.001 * seed))
    folder = drive(space, tmp_path, ["confirm.margin=0.05"])
    assert (comparisons(folder)["a"]["finding"], comparisons(folder)["a"]["caveats"]) == (
        "equivalent",
        "chosen_after_look",
    )
    assert "does not exclude a design which fails in a few of its runs" in " ".join(statements(folder))


def test_an_undefined_score_or_other_problems_give_no_verdict_and_hide_no_arm(tmp_path, capsys):
    def accuracy(arm, seed):
        return None if arm == "never" or (arm, seed) == ("once", 1) else 0.9 - 0.3 * (arm == "worse")

    arms = {"best": {}, "worse": {}, "never": {}, "once": {}, "other": {"task": {"states": 5}}}
    folder = drive(small_space(tmp_path, arms, confirm={"seeds": 3}), tmp_path, tamper=planting(accuracy))
    findings = {arm: row["finding"] for arm, row in comparisons(folder).items()}
    assert findings == {"worse": "worse", "never": "none", "once": "none", "other": "none"}
    out = command(capsys, "report", folder.path)[1]
    assert "in 3 of the 3 runs of never" in out
    assert "in 1 of the 3 runs of once" in out
    assert "in task.states" in out


def test_a_probes_metric_can_carry_the_verdict():
    flags = ["confirm.metric=test/probe.mod_4.layer_1.nonlinear/accuracy", "eval.probes=[scratch, padded]"]
    others = [
        f"arms.{arm}=null" for arm in read_space("collatz_transplant").space.arms if arm not in ("scratch", "padded")
    ]
    assert read_space("collatz_transplant", settings=flags + others)
    with pytest.raises(BadInput, match="does not measure"):
        read_space("collatz_transplant", settings=[flags[0].replace("layer_1", "layer_2"), flags[1], *others])


def test_each_search_begins_with_the_starts_that_lie_in_its_ranges(tmp_path):
    arms = {
        "a": {"model": {"depth": {"log_int": [1, 9]}}, "train": {"clip": {"uniform": [0.1, 0.9], "step": 0.1}}},
        "b": {"model": {"depth": {"choice": [2, 3]}}, **SEARCHED},
    }
    search = {
        "trials_per_arm": 5,
        "startup_trials": 1,
        "start": [{"model.depth": 7, "train.clip": 0.3}, {"model.depth": 2}],
    }
    trials = [
        trial for trial in trials_of(drive(small_space(tmp_path, arms, search=search), tmp_path)) if not trial.scores
    ]
    started = [(trial.id, trial.settings["model.depth"]) for trial in trials if trial.origin == "start"]
    assert sorted(started) == [("a-s000", 7), ("a-s001", 2), ("b-s000", 2)]
    assert trials[0].settings["train.clip"] == 0.3
    assert {trial.settings["train.clip"] for trial in trials if trial.arm == "a"} <= {n / 10 for n in range(1, 10)}


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ([], None),
        (
            ["search.trials_per_arm=8"],
            "The grid of a has 12 cells, and only 8 of them will be trained. Give --trials 12",
        ),
        (
            ["confirm.seeds=2"],
            "No finding is possible with confirm.seeds at 2, whatever the scores. That takes 3",
        ),
        (["search.repeats=2"], "No finding is possible with search.repeats at 2"),
    ],
)
def test_the_dry_run_tells_of_a_cut_grid_and_of_too_few_repeats(tmp_path, capsys, flags, notice):
    arms = {"a": {"model": {"depth": {"int": [1, 4]}, "heads": {"choice": [1, 2, 4]}}}, "b": {}}
    space = small_space(tmp_path, arms, search={"sampler": "grid", "trials_per_arm": 12}, confirm={"seeds": 5})
    arguments = ["launch", "--space", space, "--dry-run", "--out", tmp_path, *(f"--set={flag}" for flag in flags)]
    notices = command_json(capsys, *arguments)["notices"]
    assert [text[: len(notice or "")] for text in notices] == ([notice] if notice else [])
    assert all(text in command(capsys, *arguments)[1] for text in notices)


@pytest.mark.parametrize("digest", [None, "of another version"])
@pytest.mark.slow
def test_a_study_of_an_earlier_version_of_a_shipped_space_continues_by_its_name(tmp_path, capsys, digest):
    flags = ["budget.flops=5e9", "arms.fixed=null", "confirm.seeds=1", "search.trials_per_arm=1"]
    old = ROOT / "tests" / "fixtures" / "iso_flop_0.1.0.yaml"
    folder = drive(old, tmp_path, flags, scale="smoke", name="iso_flop-smoke")
    with closing(sqlite3.connect(folder.ledger_path)) as db, db:
        by_name = Options("iso_flop", "smoke", tuple(flags)).new_launch()
        db.execute("UPDATE launches SET entry = ?", [by_name.model_dump_json()])
        db.execute("UPDATE study SET entry = json_set(entry, '$.shipped_digest', ?)", [digest])
    before = trials_of(folder)
    arguments = ["launch", "--space", "iso_flop", "--scale", "smoke", "--out", tmp_path, *(f"--set={f}" for f in flags)]

    plan = command_json(capsys, *arguments, "--trials", "2", "--set=train.backend=reference", "--dry-run")
    assert (plan["arms"]["looped"]["search_trials"], plan["arms"]["looped"]["settings"]["model.width"]) == (2, 64)
    assert plan["arms"].keys() == {"looped", "aligned"}
    assert command(capsys, *arguments, "--set=train.lr=0.1", "--dry-run")[0] == 2
    other = ["launch", "--space", "path_star", "--name", "iso_flop-smoke", "--out", tmp_path, "--dry-run"]
    assert "started with another space" in command(capsys, *other)[2]
    if digest is None:
        err = study(*arguments, "--set=confirm.seeds=2").err
        assert err.count("begun with an earlier version of iso_flop") == 1
        assert "--name" in err
        assert trials_of(folder)[: len(before)] == before
        assert len(trials_of(folder)) == len(before) + 2
