"""The search, ASHA and the confirm phase, with real training and a real ledger but no Ray."""

import resource

import psutil
import pytest
from optuna.trial import TrialState
from support import TINY, drive, report_page, statements, substance, trials_of, write_space

from search_spaces.spec.region import Region
from search_spaces.spec.schema import Asha
from search_spaces.validate.space import read_space
from study.analysis.results import Results
from study.analysis.widths import next_repeat
from study.cluster.packing import Size, gpus_per_trial, heaviest_trials
from study.cluster.request import Request
from study.record.errors import StudyFailed
from study.record.standings import seconds_left, standings
from study.search.asha import Rungs
from study.search.messages import Update
from study.search.planner import Planner
from study.search.sampler import Sampler
from study.training.gpu_need import GpuNeed
from tasks.errors import BadInput
from tasks.reading.files import Files

DISCRETE = {"model": {"width": 12, "heads": {"int": [1, 5]}}, "train": {"batch_size": 4}, "budget": {"steps": 2}}


def by_phase(folder, phase, arm=None):
    return [trial for trial in trials_of(folder) if trial.phase == phase and arm in (None, trial.arm)]


def test_asha_keeps_the_better_share_once_it_has_enough_scores():
    rungs = Rungs(Asha(reduction=2, min_trials=3))
    assert [rungs.add(0, cost) for cost in (1, 5, 9, 2, 6, 0)] == [True, True, False, True, False, True]
    assert rungs.add(1, 100)


def test_ties_do_not_all_survive():
    rungs = Rungs(Asha())
    assert [rungs.add(0, 1.0) for _ in range(5)] == [True, True, False, False, False]


def test_the_winner_is_confirmed_on_fresh_seeds_that_all_arms_share(finished):
    for arm in TINY["arms"]:
        search, confirm = by_phase(finished, "search", arm), by_phase(finished, "confirm", arm)
        best = min((trial for trial in search if trial.outcome == "completed"), key=lambda trial: trial.objective)
        assert [trial.id for trial in search] == [f"{arm}-s{number:03d}" for number in range(5)]
        assert [trial.origin for trial in search] == ["random"] * 2 + ["tpe"] * 3
        assert [(t.id, t.seed, t.config, t.steps) for t in confirm] == [
            (f"{arm}-c{n}", n, best.config, 8) for n in (0, 1)
        ]
        assert not {trial.seed for trial in search} & {0, 1}
        assert all(trial.settings["model.heads"] != 3 for trial in search)


def test_optuna_hears_of_a_stopped_trial_as_pruned_at_its_rung(finished):
    study = finished.snapshot().study
    trial = next(trial for trial in trials_of(finished) if trial.outcome == "pruned")
    sampler = Sampler(trial.arm, Region(study.space.arms[trial.arm], Files()), study.space.search, study.objective)
    told = sampler.as_optuna_trial(trial, {})
    assert (told.state, told.value, told.intermediate_values) == (TrialState.PRUNED, None, trial.rungs)
    assert trial.steps in (2, 4)


def test_the_starting_trials_cover_each_range(tmp_path):
    space = write_space(tmp_path, arms={"a": {"model": {"heads": 2, "depth": {"int": [1, 5]}}}}, budget={"steps": 1})
    search = by_phase(drive(space, tmp_path, ["search.startup_trials=5"]), "search")
    assert sorted(trial.settings["model.depth"] for trial in search) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_small_arm_is_used_up_without_repeats(tmp_path, sampler):
    space = write_space(tmp_path, **DISCRETE, arms={"a": {}}, search={"trials_per_arm": 30, "sampler": sampler})
    folder = drive(space, tmp_path, ["search.startup_trials=1"])
    assert sorted(trial.settings["model.heads"] for trial in by_phase(folder, "search")) == [1, 2, 3, 4]
    assert len(by_phase(folder, "confirm")) == 2


def test_an_arm_without_ranges_goes_straight_to_confirm(tmp_path):
    folder = drive(write_space(tmp_path, **DISCRETE, arms={"a": {"model": {"heads": 2}}}), tmp_path)
    assert [trial.id for trial in trials_of(folder)] == ["a-c0", "a-c1"]


def test_without_asha_nothing_is_stopped(tmp_path):
    folder = drive(write_space(tmp_path, asha=False), tmp_path)
    assert {trial.outcome for trial in trials_of(folder)} == {"completed"}


def test_a_diverging_trial_is_marked_and_never_wins(tmp_path):
    space = write_space(tmp_path, arms={"a": {"model": {"heads": 2}, "train": {"lr": {"choice": [1e9, 0.01]}}}})
    outcomes = [(trial.settings["train.lr"], trial.outcome) for trial in trials_of(drive(space, tmp_path))]
    assert sorted(outcomes) == [(0.01, "completed")] * 3 + [(1e9, "diverged")]


@pytest.mark.parametrize("every", [4, 7])
def test_a_study_that_is_killed_again_and_again_ends_the_same(finished, tmp_path, every):
    space = write_space(tmp_path)
    for _ in range(40):
        folder = drive(space, tmp_path, kill_after=every)
        if folder.snapshot().state == "finished":
            break
    assert substance(folder) == substance(finished)


def test_a_broken_checkpoint_falls_back_to_the_one_before(finished, tmp_path):
    space = write_space(tmp_path)
    folder = drive(space, tmp_path, kill_after=4)
    [trial] = trials_of(folder)
    assert [checkpoint.step for checkpoint in trial.checkpoints] == [2, 4]
    path = folder.path / trial.checkpoints[-1].path
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    steps = []
    drive(space, tmp_path, tamper=lambda job, update: steps.append(update.result.step) or update)
    assert steps[0] == 4
    assert path.read_bytes() == whole
    assert substance(folder) == substance(finished)


def test_checkpoints_are_also_written_by_the_clock(finished, tmp_path):
    flags = ["checkpoints.every_seconds=1e-9"]
    folder = drive(write_space(tmp_path), tmp_path, flags, kill_after=8)
    assert [checkpoint.step for checkpoint in trials_of(folder)[0].checkpoints] == [2, 4, 6, 7]
    drive(write_space(tmp_path), tmp_path, flags)
    assert [checkpoint.step for checkpoint in trials_of(folder)[0].checkpoints] == [2, 4, 8]
    assert substance(folder) == substance(finished)


def test_more_trials_extend_a_study_and_supersede_a_beaten_winner(finished, tmp_path):
    space = write_space(tmp_path)
    drive(space, tmp_path, ["search.trials_per_arm=1"])
    folder = drive(space, tmp_path)

    def winners(study):
        return sorted((t.arm, t.seed, t.config_id, t.objective) for t in by_phase(study, "confirm") if not t.superseded)

    assert [t.config for t in by_phase(folder, "search")] == [t.config for t in by_phase(finished, "search")]
    assert winners(folder) == winners(finished)
    assert any(trial.superseded for trial in trials_of(folder))
    assert {len(row.estimate.values) for row in Results(folder).headline} == {2}


def test_added_seeds_are_owned_up_to(copied, tmp_path):
    assert not any("first look" in caveat for caveat in statements(copied))
    drive(write_space(tmp_path), copied.path.parent, ["confirm.seeds=3"])
    assert [trial.late for trial in by_phase(copied, "confirm", "fixed")] == [False, False, True]
    assert any("first 2 were added after a first look" in caveat for caveat in statements(copied))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("budget.steps=9", "budget.steps was 8 and is now 9"),
        ("asha=false", "asha"),
        ("arms.fixed.model.depth=3", "depth was 2 and is now 3"),
    ],
)
def test_a_changed_space_is_refused(copied, finished, tmp_path, change, named):
    with pytest.raises(BadInput, match=f"{named}.*--name"):
        drive(write_space(tmp_path), copied.path.parent, [change])
    assert substance(copied) == substance(finished)


@pytest.mark.parametrize("keep", ["last", "winners"])
def test_only_the_checkpoints_that_are_asked_for_stay(finished, tmp_path, keep):
    folder = drive(write_space(tmp_path), tmp_path, [f"checkpoints.keep={keep}"])
    winning = {trial.config_id for trial in by_phase(folder, "confirm")}
    for trial in trials_of(folder):
        wanted = keep == "last" or trial.config_id in winning
        assert [checkpoint.step for checkpoint in trial.checkpoints] == [trial.steps] * wanted
    files = {str(path.relative_to(folder.path)) for path in folder.path.rglob("*.safetensors")}
    assert files == {checkpoint.path for trial in trials_of(folder) for checkpoint in trial.checkpoints}
    assert substance(folder) == substance(finished)


@pytest.fixture
def little_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


HUGE = {"task": {"states": 4096}, "train": {"batch_size": 1_000_000}}


def test_running_out_of_memory_fails_only_its_own_trials(tmp_path, little_memory):
    folder = drive(write_space(tmp_path, arms={"huge": HUGE, "small": {}}, search={"trials_per_arm": 3}), tmp_path)
    assert {(t.outcome, "allocate memory" in t.error) for t in by_phase(folder, "search", "huge")} == {("failed", True)}
    assert [trial.id for trial in by_phase(folder, "confirm")] == ["small-c0", "small-c1"]


def test_a_study_in_which_all_fail_alike_stops_early_with_the_cause(tmp_path, little_memory):
    with pytest.raises(StudyFailed, match=r"All 3 trials so far failed alike.*allocate memory"):
        drive(write_space(tmp_path, arms={"a": HUGE, "b": HUGE}), tmp_path)


def test_failed_trials_are_tried_again_by_the_next_launch(finished, tmp_path):
    with pytest.raises(StudyFailed):
        drive(write_space(tmp_path), tmp_path, tamper=lambda job, update: Update(error="ImportError: no torch"))
    folder = drive(write_space(tmp_path), tmp_path)
    assert len(trials_of(folder)) == 14
    assert {t.outcome for t in trials_of(folder)} == {"completed", "pruned"}


def test_trials_that_fail_again_do_not_stop_a_continued_study(tmp_path):
    def fail(job, update):
        return Update(error="MemoryError") if job.trial in ("looped-s000", "fixed-s001", "looped-s001") else update

    drive(write_space(tmp_path), tmp_path, kill_after=10, tamper=fail)
    folder = drive(write_space(tmp_path), tmp_path, tamper=fail)
    assert len(by_phase(folder, "confirm")) == 4


def test_a_trial_whose_worker_keeps_dying_fails(tmp_path):
    folder = drive(write_space(tmp_path), tmp_path, kill_after=2)
    with folder.ledger() as ledger:
        planner = Planner(ledger, folder.places(ledger.study()), next_repeat)
        for _ in range(3):
            job = planner.next_job()
            assert job.trial == "fixed-s000"
            assert [checkpoint.step for checkpoint in job.checkpoints] == [2]
            planner.lost(job.trial, "killed")
        assert planner.next_job().trial == "looped-s000"
    assert trials_of(folder)[0].outcome == "failed"


def test_spared_trials_run_on_and_the_report_says_what_became_of_them(finished, tmp_path):
    def late_bloomer(job, update):
        if job.trial == "fixed-s004":
            update.result.metrics["val/loss"] = 0.0 if update.result.outcome else 99.0
        return update

    folder = drive(write_space(tmp_path, asha={"spare": 1}), tmp_path, tamper=late_bloomer)
    assert {trial.outcome for trial in trials_of(folder)} == {"completed"}
    assert (folder.snapshot().trial("fixed-s004").spared, folder.snapshot().trial("fixed-s004").rungs) == (
        True,
        {0: 99},
    )
    assert "would have stopped the winner fixed-s004" in report_page(folder)
    assert not any(trial.spared for trial in trials_of(finished))


@pytest.mark.parametrize(
    ("card_gb", "trial_gb", "busy", "node", "trials"),
    [
        (80, 1, 0.05, (16, 1), 8),  # never more than eight
        (80, 1, 0.3, (16, 1), 3),  # just enough to keep the card busy
        (80, 1, 0.95, (16, 2), 2),  # a trial that keeps it busy gets it whole
        (80, 20, 0.1, (16, 1), 3),
        (24, 20, 0.1, (16, 1), 1),
        (80, 1, 0.05, (6, 2), 6),  # each needs a CPU
        (80, 1, 0.05, (1, 4), 1),
        (80, 1, 0.05, (4, 0), 4),
    ],
)
def test_trials_share_a_card_while_it_would_wait_and_they_fit(card_gb, trial_gb, busy, node, trials):
    share = gpus_per_trial(Request(), [Size(*node)], lambda: [GpuNeed(card_gb << 30, trial_gb << 30, busy)], 100)
    assert Size(*node).slots(1, share) == trials


@pytest.mark.parametrize(
    ("request_", "nodes", "trials", "share"),
    [
        (Request(), [(64, 4)], 4, 1),
        (Request(), [(64, 4)], 5, 0.5),
        (Request(max_concurrent=4), [(64, 4)], 100, 1),
        (Request(gpus=0.25, max_concurrent=8), [(64, 2), (64, 2)], 100, 0.5),
        (Request(gpus=0.25), [(4, 4)], 100, 1),
        (Request(gpus=0.25), [(16, 1), (4, 4)], 100, 0.25),
        (Request(gpus=0.3), [(16, 1)], 100, 0.3333),
        (Request(gpus=2), [(16, 4)], 1, 2),
        (Request(gpus=0), [(16, 4)], 1, 0),
    ],
)
def test_no_card_is_shared_while_another_could_stay_idle(request_, nodes, trials, share):
    sizes = [Size(*node) for node in nodes]
    assert gpus_per_trial(request_, sizes, lambda: [GpuNeed(80, 1, 0.01)], trials) == share


def test_a_study_keeps_the_precision_of_its_first_workers(tmp_path):
    folder = drive(write_space(tmp_path), tmp_path, kill_after=1)
    for suitable in ("bfloat16", "float32"):
        with folder.ledger() as ledger:
            planner = Planner(ledger, folder.places(ledger.study()), next_repeat)
            assert planner.fix_precision(suitable) == "bfloat16"
            assert any("began in bfloat16" in notice for notice in planner.notices) == (suitable == "float32")
    drive(write_space(tmp_path), tmp_path)
    assert {trial.precision for trial in trials_of(folder)} == {"bfloat16"}


def test_a_stored_study_keeps_the_precision_of_its_trials(stored):
    with stored.ledger() as ledger:
        assert Planner(ledger, stored.places(ledger.study()), next_repeat).fix_precision("bfloat16") == "float32"


def test_the_trials_that_are_measured_are_the_heaviest_and_need_no_donor():
    [trial] = heaviest_trials(read_space("collatz_transplant", settings=["arms.sister_donor.model.decoder.depth=9"]))
    assert trial.config["model"]["decoder"]["depth"] == 9
    assert trial.config["stages"][0]["borrow"] == {}


def test_the_time_left_counts_the_gaps_between_trials_but_no_interruption(finished):
    def left(gap):
        timed = {"seconds": 1.0, "progress": 1.0, "created": 10.0, "ended": 11.0 + gap}
        trials = [trial.model_copy(update=timed) for trial in by_phase(finished, "search")]
        return seconds_left(standings(finished.snapshot().study, trials), workers=2)

    confirms = 2 * len(TINY["arms"])
    assert [left(gap) for gap in (0, 0.5, 86_400)] == [confirms * seconds / 2 for seconds in (1, 1.5, 3)]
