"""A study that goes on after its space was edited."""

import copy
import os
import random
import re
import shutil

import polars as pl
import pytest
import yaml
from support import (
    ROOT,
    TINY,
    assert_as_if_afresh,
    assert_mirrored,
    command,
    command_json,
    drive,
    statements,
    substance,
    trials_of,
    write_space,
)

from search_spaces.spec.paths import flatten, nest
from study import api
from study.analysis.results import Results
from study.record.folder import Folder
from tasks.errors import BadInput

START = {"search.trials_per_arm": 3, "model.heads": {"choice": [2, 4]}, "eval.times": 2, "eval.examples": 16}
SEEDS = int(os.environ.get("STUDY_TEST_GROWTHS", "6"))
DEEP = {"arms.deep.model.depth": 3}


class Growing:
    """A space file, and the study that follows its edits."""

    def __init__(self, home, **start):
        home.mkdir(exist_ok=True)
        self.home = home
        self.settings = flatten(copy.deepcopy(TINY)) | START | start
        self.folder = Folder(home / "tiny")

    def edit(self, changes):
        self.settings = {path: value for path, value in (self.settings | changes).items() if value is not None}
        self.path = write_space(self.home, **nest(self.settings))
        return self

    def launch(self, **options):
        """Returns the ids of the trials that were trained, and of those that were only scored."""
        trained = set()
        scored = set()

        def watch(job, update):
            (scored if job.unscored else trained).add(job.trial)
            return update

        drive(self.path, self.home, tamper=watch, **options)
        return trained, scored

    def preview(self, capsys, *flags):
        return command_json(capsys, "launch", "--space", self.path, "--out", self.home, "--dry-run", *flags)


def of_arm(folder, arm):
    trials, curves = substance(folder)
    return [row for row in trials if row[0].startswith(arm)], [row for row in curves if row[0].startswith(arm)]


@pytest.mark.slow
def test_every_edit_in_turn_trains_only_what_is_new(tmp_path, capsys):
    study = Growing(tmp_path)
    ever, _ = study.edit({}).launch()

    def step(changes, redo=(), exact=True):
        """What the dry run promised is what is trained, and nothing is trained twice or lost."""
        before = {trial.id: (trial.config, trial.steps, trial.scores) for trial in trials_of(study.folder)}
        ledger = study.folder.ledger_path.read_bytes()
        plan = study.edit(changes).preview(capsys, *(f"--redo={arm}" for arm in redo))
        assert study.folder.ledger_path.read_bytes() == ledger
        trained, scored = study.launch(redo=redo)
        assert not trained & ever
        assert len(scored) == plan["growth"]["scored_again"]
        assert len(trained) == plan["growth"]["to_train"] or (not exact and len(trained) > plan["growth"]["to_train"])
        assert (plan["growth"]["flops_to_train"] > 0) == bool(trained)
        ever.update(trained)
        now = {trial.id: trial for trial in trials_of(study.folder)}
        for name, (config, steps, scores) in before.items():
            assert (now[name].config, now[name].steps) == (config, steps)
            assert now[name].scores.items() >= scores.items()
        return trained, scored, " ".join(plan["notices"])

    trained, _, notices = step(DEEP)
    assert {name.partition("-")[0] for name in trained} == {"deep"}
    assert "the arm deep was added" in notices
    from_the_start = Growing(tmp_path / "other", **DEEP).edit({})
    from_the_start.launch()
    assert of_arm(study.folder, "deep") == of_arm(from_the_start.folder, "deep")

    assert all("-budget_0.5-" in name for name in step({"ladder": [0.5]})[0])
    assert step({"confirm.seeds": 3})[0] == {f"{arm}-c2" for arm in study.folder.snapshot().study.contenders}
    assert "looped-r1-s000" in step({"search.repeats": 2})[0]

    heads = {trial.id: trial.settings["model.heads"] for trial in trials_of(study.folder)}
    trained, _, notices = step({"model.heads": {"choice": [1, 4, 2]}, "train.lr": {"log_uniform": [1e-4, 3e-2]}})
    assert not trained
    assert "takes more to explore" in notices
    assert {trial.id: [1, 4, 2][trial.point["model.heads"]] for trial in trials_of(study.folder)} == heads
    assert "fixed-s003" in step({"search.trials_per_arm": 4}, exact=False)[0]

    trained, scored, _ = step({"eval.test": [{"mapping": "cycle", "hops": [4, 5, 7]}]})
    assert not trained
    assert len(scored) == 24
    assert step({"confirm.metric": "test/cycle_hops_7/accuracy", "confirm.baseline": "deep"})[:2] == (set(), set())
    found = api.open_study(study.folder.path)
    assert set(found.comparisons()["metric"]) == {"test/cycle_hops_7/accuracy"}
    assert set(found.comparisons()["finding"]) == {"unclear"}
    assert all("chosen_after_look" in codes for codes in found.comparisons()["caveats"])

    step({"ladder": None, "arms.fixed.model.depth": None})
    assert found.comparisons()["arm"].to_list() == ["looped"]
    assert set(found.trials().filter(~pl.col("removed"))["arm"]) == {"looped", "deep"}
    assert found.load_model("fixed").settings["model.depth"] == 2

    study.edit({"arms.deep.model.depth": 4})
    with pytest.raises(BadInput, match=r"arms.deep.model.depth was 3 and is now 4.*--redo deep"):
        study.launch()
    trained, _, _ = step({}, redo=("deep",))
    deep = found.trials().filter(arm="deep")
    assert set(deep.filter(~pl.col("superseded"))["trial"]) == trained
    assert set(deep.filter(pl.col("model.depth") == 3)["superseded"]) == {True}
    assert not step({}, redo=("deep",))[0]  # the same command continues

    assert not step({"arms.fixed.model.depth": 2})[0]
    assert "fixed" in found.comparisons()["arm"]

    results = Results(study.folder)
    assert len(results.study.earlier) == 11
    assert results.study.earlier[0].space.arms.keys() == {"fixed", "looped"}
    assert any(
        text.startswith("After a first look at the test scores: the arm deep was")
        for text in statements(results.folder)
    )
    assert command_json(capsys, "replay", study.folder.path, "deep-c0")["identical"]
    assert command(capsys, "sync", study.folder.path)[0] == 0
    assert assert_mirrored(study.folder)["fixed-budget_0.5-c0"].data.tags["removed"] == "true"
    assert "the arm deep was changed and begun again" in found.report().read_text()


@pytest.mark.slow
def test_a_slice_that_is_added_has_the_scores_that_it_would_have_had_and_reaches_mlflow(tmp_path, capsys):
    more = {"eval.test": [{"mapping": "cycle", "hops": [4, 5]}, {"hops": 6, "unrolls": [1, 2]}]}
    whole = Growing(tmp_path / "whole", **more).edit({})
    whole.launch()
    study = Growing(tmp_path).edit({})
    study.launch()
    command(capsys, "sync", study.folder.path)
    assert study.edit(more).launch() == (set(), {"fixed-c0", "fixed-c1", "looped-c0", "looped-c1"})
    assert substance(study.folder) == substance(whole.folder)
    command(capsys, "sync", study.folder.path)
    assert "test/function_hops_6.unrolls_2/accuracy" in assert_mirrored(study.folder)["fixed-c0"].data.metrics


@pytest.mark.slow
@pytest.mark.parametrize("kill_after", [1, 4, 9, 17, 26])
def test_a_grown_study_survives_a_kill(tmp_path, kill_after):
    edits = DEEP | {"arms.fixed.model.depth": 1, "eval.test": [{"hops": 5}], "model.heads": {"choice": [1, 2, 4]}}
    ends = []
    for name, kill in (("whole", None), ("killed", kill_after)):
        study = Growing(tmp_path / name).edit({})
        study.launch()
        study.edit(edits).launch(redo=("fixed",), kill_after=kill)
        assert bool(kill) == any(map(bool, study.launch(redo=("fixed",))))
        ends.append(substance(study.folder))
    assert ends[0] == ends[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget.steps": 9}, "budget.steps was 8 and is now 9. To continue"),
        ({"eval.examples": 17}, "eval.examples was 48"),
        ({"eval.val": [{"hops": 5}]}, "eval.val was"),
        ({"objective.metric": "val/accuracy"}, "objective.metric was"),
        ({"search.seed": 1}, "search.seed was"),
        ({"asha": False}, "asha is now switched off"),
    ],
)
def test_what_binds_a_study_is_refused_even_with_redo(copied, tmp_path, changes, message):
    path = write_space(tmp_path, **nest(flatten(TINY) | changes))
    with pytest.raises(BadInput, match=message):
        drive(path, copied.path.parent, redo=("fixed", "looped"))


@pytest.mark.parametrize(
    ("changes", "arms"),
    [
        ({"train.lr": {"log_uniform": [2e-3, 1e-1]}}, "--redo fixed --redo looped"),
        ({"arms.looped.model.loop.margin": {"int": [1, 3]}}, "add --redo looped\\."),
        ({"arms.fixed.budget.times": 2}, "add --redo fixed\\."),
        ({"arms.fixed.model.depth": {"int": [3, 4]}}, "add --redo fixed\\."),
    ],
)
def test_a_range_that_loses_a_configuration_needs_redo(copied, tmp_path, changes, arms):
    with pytest.raises(BadInput, match=arms):
        drive(write_space(tmp_path, **nest(flatten(TINY) | changes)), copied.path.parent)


def test_an_arm_that_gains_its_first_range_keeps_its_trials_if_they_win(tmp_path):
    study = Growing(
        tmp_path, **{"model.heads": 2, "train.lr": 1e-2, "arms.looped.model.loop.margin": 0, "budget.steps": 60}
    ).edit({})
    study.launch()
    trained, _ = study.edit({"arms.fixed.train.lr": {"choice": [1e-9, 1e-2]}}).launch()
    assert trained == {"fixed-s000", "fixed-s001"}
    assert [trial.id for trial in Results(study.folder).standings["fixed"].scored] == ["fixed-c0", "fixed-c1"]


def test_a_wider_grid_is_trained_whole(tmp_path):
    grid = {"train.lr": 1e-2, "model.heads": 2, "arms.fixed.model.depth": {"int": [1, 3]}, "search.sampler": "grid"}
    study = Growing(tmp_path, **grid, **{"search.trials_per_arm": 9, "asha": False}).edit({})
    study.launch()
    study.edit({"arms.fixed.model.depth": {"int": [1, 7]}}).launch()
    depths = [trial.settings["model.depth"] for trial in Results(study.folder).standings["fixed"].search]
    assert sorted(depths) == [1, 2, 3, 4, 5, 6, 7]


def borrowing(at=1):
    return {"arms.thief.model.depth": 2, "arms.thief.stages": [{"borrow": {"looped": {"arm": "fixed", "at": at}}}]}


def test_a_new_arm_borrows_a_finished_donors_last_weights_and_is_redone_with_it(tmp_path):
    study = Growing(tmp_path, **{"model.heads": 2}).edit({})
    study.launch()
    with pytest.raises(BadInput, match=r"fixed did not keep its weights at 0.5 of its budget.*--redo fixed\."):
        study.edit(borrowing(0.5)).launch()
    assert {name.partition("-")[0] for name in study.edit(borrowing()).launch()[0]} == {"thief"}
    with pytest.raises(BadInput, match=r"thief borrows from fixed.*add --redo thief\."):
        study.edit({"arms.fixed.train.clip": 2}).launch(redo=("fixed",))
    trained, _ = study.launch(redo=("fixed", "thief"))
    assert {trial.donors[0].trial for trial in Results(study.folder).standings["thief"].scored} <= trained


def test_a_failed_donor_seed_holds_back_only_its_own_borrower(tmp_path):
    def fail_the_first(job, update):
        if job.trial == "fixed-c0":
            update.result, update.error = None, "RuntimeError: out of memory"
        return update

    study = Growing(tmp_path, **{"model.heads": 2, "confirm.seeds": 3}, **borrowing()).edit({})
    drive(study.path, tmp_path, tamper=fail_the_first)
    assert [trial.id for trial in Results(study.folder).standings["thief"].scored] == ["thief-c1", "thief-c2"]


def test_a_study_of_the_release_gains_an_arm_and_a_slice(tmp_path):
    folder = Folder(shutil.copytree(ROOT / "tests" / "fixtures" / "released" / "pointer", tmp_path / "pointer"))
    before = [trial for trial in trials_of(folder) if trial.finished]
    space = yaml.safe_load((folder.path / "space.yaml").read_text())
    space["arms"]["wider"] = copy.deepcopy(next(iter(space["arms"].values())))
    space["arms"]["wider"]["model"]["width"] *= 2
    space["eval"]["test"].append({"mapping": "permutation", "hops": 11})
    (tmp_path / "grown.yaml").write_text(yaml.safe_dump(space))
    drive(tmp_path / "grown.yaml", tmp_path, ["checkpoints.every_seconds=180"], name="pointer")

    summary = api.open_study(folder.path).summary().filter(metric="test/permutation_hops_11/accuracy")
    assert set(summary["arm"]) == set(space["arms"])
    assert set(summary["seeds"]) == {space["confirm"]["seeds"]}
    now = {trial.id: trial for trial in trials_of(folder)}
    assert before
    assert all((now[old.id].checkpoints, now[old.id].ended) == (old.checkpoints, old.ended) for old in before)


def test_a_slice_that_changes_is_scored_again_and_mlflow_shows_the_new_score(tmp_path, capsys):
    def sampled(temperature):
        return {"eval.test": [{"name": "sampled", "temperature": temperature}]}

    study = Growing(tmp_path, **sampled(0.01), **{"confirm.metric": "test/sampled/accuracy"}).edit({})
    study.launch()
    command(capsys, "sync", study.folder.path)
    before = study.folder.snapshot().trial("fixed").scores
    assert study.edit(sampled(50)).launch() == (set(), {"fixed-c0", "fixed-c1", "looped-c0", "looped-c1"})
    after = study.folder.snapshot().trial("fixed").scores
    assert after["test/sampled/repeat_rate"].value < before["test/sampled/repeat_rate"].value
    assert_as_if_afresh(study.folder)
    assert "chosen_after_look" in api.open_study(study.folder.path).comparisons()["caveats"][0]
    command(capsys, "sync", study.folder.path)
    assert_mirrored(study.folder)


def test_the_search_and_the_seeds_of_a_borrower_follow_their_donor(tmp_path):
    start = {"model.heads": 2, "budget.steps": 60, "arms.fixed.train.lr": 1e-9, "arms.looped.model.loop.margin": 0}
    study = Growing(tmp_path, **start, **borrowing()).edit({})
    first, _ = study.launch()
    study.edit({"arms.fixed.train.lr": {"choice": [1e-9, 1e-2]}}).launch()
    superseded = {trial.id for trial in trials_of(study.folder) if trial.superseded}
    assert superseded == {name for name in first if not name.startswith("looped")}
    assert_as_if_afresh(study.folder)


def test_a_winner_is_at_the_edge_until_its_search_has_looked_beyond(tmp_path):
    def at_the_edge():
        return any(text.startswith("In fixed") and "the highest train.lr" in text for text in statements(study.folder))

    rates = [1e-9, 1e-6, 1e-3]
    start = {"model.heads": 2, "budget.steps": 60, "train.lr": {"choice": rates}, "arms.looped.model.loop.margin": 0}
    study = Growing(tmp_path, **start).edit({})
    study.launch()
    assert at_the_edge()
    study.edit({"train.lr": {"choice": [*rates, 1e9]}}).launch()
    assert at_the_edge()
    study.edit({"search.trials_per_arm": 4}).launch()
    assert not at_the_edge()


SLICES = [
    *({"name": "mine", "temperature": temperature} for temperature in (0.1, 5)),
    *({"name": "mine", "hops": hops} for hops in (2, 5)),
    *({"hops": 5, "unrolls": unrolls} for unrolls in ([1, 2], [2, 3, 4], 3)),
    {"hops": 2, "examples": 7},  # it takes the name of a part of the default slice
    {"examples": 9},
    {"exit": {"confidence": 0.3}, "unrolls": 3},
]


def random_edit(generator, settings):
    def more(path, default):
        return {path: settings.get(path, default) + 1}

    slices = generator.sample(SLICES, 3)
    slices = [entry for place, entry in enumerate(slices) if "name" not in entry or not place]
    rates = settings["arms.fixed.train.lr"]
    rates = rates["choice"] if isinstance(rates, dict) else [rates]
    heir = {"arms.heir.model.depth": 2, "arms.heir.stages": [{"borrow": {"head": {"arm": "thief"}}}]}
    return generator.choice(
        [
            {"eval.test": slices},
            {"eval.test": slices[:1]},
            {"arms.fixed.train.lr": {"choice": [*rates, generator.uniform(1e-3, 3e-2)]}},
            {"arms.fixed.train.lr": {"choice": [*rates, 0.01 + len(rates) / 1e3]}} | more("search.trials_per_arm", 0),
            {"arms.fixed.train.clip": generator.choice([0.5, 1, 2])},
            {"arms.thief.train.lr": {"log_uniform": [1e-3, generator.choice([2e-2, 4e-2])]}},
            borrowing(generator.choice([1, 0.3])),
            dict.fromkeys(heir) if "arms.heir.stages" in settings else heir,
            {"ladder": None if "ladder" in settings else [0.5]},
            more("search.trials_per_arm", 0),
            more("confirm.seeds", 0),
            {"search.repeats": 2},
        ]
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, SEEDS))])
def test_after_any_edits_each_score_that_counts_is_what_the_last_space_gives_afresh(tmp_path, seed):
    generator = random.Random(seed)
    start = {"model.heads": 2, "train.lr": 1e-2, "arms.fixed.train.lr": 1e-5, "search.trials_per_arm": 2}
    start |= {"confirm.seeds": 1, "budget.steps": 12, "eval.threshold.value": 0.2}
    study = Growing(tmp_path, **start, **borrowing()).edit({})
    study.launch()
    for _ in range(7):
        study.edit(random_edit(generator, study.settings))
        try:
            study.launch(kill_after=generator.choice([None, None, 3, 9]))
        except BadInput as refusal:
            assert "--redo" in str(refusal)
            study.launch(redo=tuple(re.findall(r"--redo (\w+)", str(refusal))))
    study.launch()
    assert_as_if_afresh(study.folder)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, SEEDS))])
def test_a_share_that_is_added_sets_nothing_aside_that_repeats_have_climbed_to(tmp_path, capsys, seed):
    generator = random.Random(seed)
    start = {"model.heads": 2, "train.lr": 1e-2, "arms.looped.model.loop.margin": 0, "budget.steps": 2, "ladder": [0.5]}
    start |= {"confirm.target": 0.99, "confirm.span": 3, "search.repeats": 2, "search.max_repeats": 2}
    study = Growing(tmp_path, **start).edit({})
    study.launch()
    assert "fixed-budget_8" in {trial.arm for trial in trials_of(study.folder)}
    for share in generator.sample([0.75, 1.5, 3, 4, 9], 2):
        kept = len(trials_of(study.folder))
        growth = study.edit({"ladder": [*study.settings["ladder"], share]}).preview(capsys)["growth"]
        assert (growth["kept"], growth["set_aside"]) == (kept, 0)
        study.launch()
    assert_as_if_afresh(study.folder)
