from collections import Counter

import pytest
import torch
from support import drive, resumed_at_every_step, substance, trials_of, write_space

from search_spaces.spec.schema import Asha, Eval
from search_spaces.spec.slices import Slice
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study.analysis.results import Results
from study.analysis.slices import scores_by_slice
from study.report.slices import by_slice
from study.training.interface import Assignment, Score
from study.training.scoring.continual import Entry, continual_scores
from study.training.steps.stream import Stream
from study.training.trainer import Trainer
from tasks.errors import BadInput

STAGES = [{"task": {"experiences": 0}}, {"task": {"experiences": 1}, "share": 2}, {"task": {"experiences": 2}}]


def config(stages=STAGES, loop=None, **train):
    return {
        "task": {"kind": "lego"},
        "model": {"width": 8, "loop": loop or {"unrolls": 2}},
        "train": {"batch_size": 16, **train},
        "stages": stages,
        "budget": {"steps": 12},
    }


def examples(settings, stage, steps=60, seed=0):
    """How often each example comes up, by its experience."""
    stream = Stream(Splits(TrialConfig.model_validate(settings), Eval()), seed, torch.device("cpu"))
    found = {0: Counter(), 1: Counter(), 2: Counter()}
    for step in range(steps):
        batch = stream.draw(stage, 0, step, 1.0)[0]
        for tokens, targets in zip(batch.tokens, batch.targets, strict=True):
            found[{0: 0, 1: 0, 4: 1, 5: 1, 2: 2, 3: 2}[int(targets.max())]][tuple(tokens.flatten().tolist())] += 1
    return found


def test_data_is_fresh_or_from_a_fixed_set():
    assert [len(seen) for seen in examples(config(), 1).values()] == [0, 960, 0]
    assert [len(seen) for seen in examples(config(examples=25), 1).values()] == [0, 25, 0]


@pytest.mark.parametrize("fixed", [None, 40])
def test_the_buffer_has_its_size_and_share_and_holds_earlier_examples(fixed):
    settings = config(replay=11, examples=fixed)
    last = examples(settings, 2)
    assert [len(last[0]), len(last[1])] == [6, 5]
    assert [seen.total() for seen in last.values()] == [120, 120, 720]
    assert all(last[stage].keys() <= examples(settings, stage)[stage].keys() for stage in (0, 1))


def test_a_stage_can_have_its_own_buffer():
    settings = config([*STAGES[:2], {**STAGES[2], "replay": 0}], replay=7)
    assert len(examples(settings, 1)[0]) == 7
    assert not examples(settings, 2)[0]


def test_seeds_in_a_row_take_every_order():
    def orders(**train):
        settings = TrialConfig.model_validate(config(**train))
        return {tuple(task.experiences for task in settings.stage_tasks(seed)) for seed in range(1000, 1006)}

    assert len(orders(stage_order="by_seed")) == 6
    assert len(orders()) == 1


@pytest.mark.parametrize("loop", [{"unrolls": 2}, {"kind": "aligned", "margin": 1}])
def test_a_trial_resumes_at_any_step_of_any_stage(loop):
    settings = config(loop=loop, replay=9, examples=50, stage_order="by_seed", dense_supervision=True)

    def trainer():
        return Trainer(Assignment(settings, 3, Eval(examples=16, times=2)), torch.device("cpu"))

    expected = list(trainer().run())
    assert [(r.step, r.stage, r.needs_checkpoint) for r in expected] == [
        (3, 0, True),
        (6, 1, False),
        (9, 1, True),
        (12, 2, True),
    ]
    assert resumed_at_every_step(trainer)[0] == expected
    assert expected[-1].metrics["test/stage_0.after_1/task_accuracy"] == expected[2].metrics["test/stage_0.a4/accuracy"]


def metrics(*evaluations):
    def row(values):
        return [Score(value, 100, 0.1) for value in values]

    history = [
        Entry(stage, {"task_accuracy": row(v), "generalization_accuracy": row(x / 2 for x in v)}, 1)
        for stage, v in evaluations
    ]
    return {name.removeprefix("test/"): score.value for name, score in continual_scores(history).items()}


def test_the_four_metrics_on_a_matrix_worked_by_hand():
    found = metrics(
        (0, [0.4, 0.0, 0.0]), (0, [0.8, 0.1, 0.0]),
        (1, [0.6, 0.7, 0.0]), (1, [0.5, 0.9, 0.2]),
        (2, [0.3, 0.8, 1.0]), (2, [0.2, 0.7, 1.0]),
    )  # fmt: skip
    assert found["task_accuracy"] == pytest.approx((0.8 + 0.9 + 1.0) / 3)
    assert found["generalization_accuracy"] == pytest.approx(0.45)
    assert found["forward_transfer"] == pytest.approx(((0.8 - 0.6) + (1.0 - 0.6)) / 2)
    assert found["performance_maintenance"] == pytest.approx(((0.2 - 0.8) + (0.7 - 0.9)) / 2)
    assert [found[f"stage_1.after_{time}/task_accuracy"] for time in range(3)] == [0.1, 0.9, 0.7]


def test_a_trial_that_ends_early_keeps_its_last_scores():
    found = metrics((0, [0.9, 0.1]))
    assert [found[name] for name in ("task_accuracy", "forward_transfer", "performance_maintenance")] == pytest.approx(
        [0.5, -0.8, 0]
    )


@pytest.mark.parametrize(
    ("times", "asha", "shares"), [(4, None, [1, 1, 1]), (6, Asha(first_rung=0.05), [1, 1, 1]), (6, None, [1, 2, 4])]
)
def test_stages_that_learn_alike_show_no_forward_transfer_however_they_are_evaluated(times, asha, shares):
    settings = config([{"share": share} for share in shares]) | {"budget": {"steps": 42}}
    trainer = Trainer(Assignment(settings, 0, Eval(examples=2, times=times), asha), torch.device("cpu"))
    real_scores = trainer.evaluator.scores

    def by_progress(parts, split):
        progress = trainer.timeline.stage_progress(trainer.state.stage, trainer.spent)
        return {name: Score(progress**0.5, 100, 0) for name in real_scores(parts, split)}

    trainer.evaluator.scores = by_progress
    found = list(trainer.run())[-1].metrics
    assert [found["test/forward_transfer"], found["test/transfer_log_ratio"]] == pytest.approx([0, 0], abs=1e-9)


def test_a_model_that_is_slower_throughout_gains_forward_transfer_and_no_log_ratio():
    def learner(*times):
        """In each stage its accuracy rises in a straight line, and is 1 after that many of 40 evaluations."""
        curves = [(stage, [min(1, n / time)] * 3) for stage, time in enumerate(times) for n in range(1, 41)]
        return metrics(*curves)

    quick, slow = learner(8, 2, 2), learner(32, 8, 8)
    assert [quick["transfer_log_ratio"], slow["transfer_log_ratio"]] == pytest.approx([2, 2])
    assert slow["forward_transfer"] == pytest.approx(4 * quick["forward_transfer"])


def beyond_training(results, arm):
    return [name for name, scores in scores_by_slice(results).items() if arm in scores.untrained_in]


def test_hops_that_a_donor_trained_on_are_inside_the_trained_range(tmp_path):
    evaluation = {"examples": 16, "task": {"max_hops": 1}, "test": [{"mapping": "cycle", "hops": [3, 12]}]}
    arms = {"donor": {"task": {"max_hops": 4}}, "borrower": {"stages": [{"borrow": {"looped": {"arm": "donor"}}}]}}
    path = write_space(tmp_path, **HOPS, model={"width": 8}, train={}, arms=arms, eval=evaluation)
    results = Results(drive(path, tmp_path))
    assert results.summaries["test/cycle_hops_12/accuracy"]["borrower"].shortcut_name == "stop_after_4"
    assert beyond_training(results, "borrower") == ["cycle_hops_12"]


def staged_space(folder, **changes):
    settings = {**config(replay=5, lr={"log_uniform": [1e-3, 1e-1]}), "eval": {"examples": 16}, "arms": {"a": {}}}
    return write_space(folder, **{**settings, "asha": {"first_rung": 0.3}, **changes})


def test_asha_compares_at_like_points_and_a_killed_study_ends_the_same(tmp_path):
    space = staged_space(tmp_path)
    whole = drive(space, tmp_path / "whole")
    with whole.ledger() as ledger:
        for trial in (trial for trial in trials_of(whole) if trial.phase == "search"):
            curve = {point.step: point.metrics["val/loss"] for point in ledger.evaluations(trial.id)}
            assert list(trial.rungs.values()) == [curve[step] for step in (4, 8) if step <= trial.steps]
    for _ in range(30):
        if (folder := drive(space, tmp_path, kill_after=6)).snapshot().state == "finished":
            break
    assert substance(folder) == substance(whole)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"task": {"experience": 1}}, r"line \d+: experience .*Did you mean experiences\?"),
        ({"task": {"experiences": {"int": [0, 1]}}}, "neither a range"),
        ({"shares": 2}, r"Did you mean share\?"),
        ({"task": {"variables": 5}}, "another length"),
        ({"task": {"names": 12}}, "built for"),
    ],
)
def test_a_wrong_stage_says_what_to_change(tmp_path, stage, message):
    with pytest.raises(BadInput, match=message):
        read_space(staged_space(tmp_path, stages=[{}, stage]))


def test_replay_without_stages_has_no_effect(tmp_path):
    with pytest.raises(BadInput, match=r"train.replay .*no effect"):
        read_space(staged_space(tmp_path, stages=[]))


@pytest.mark.parametrize("examples", [None, 50])
@pytest.mark.parametrize("task", [{"kind": "lego"}, {"kind": "path_star", "mask": 0.5}, {"kind": "pointer"}])
def test_batches_made_ahead_are_those_made_one_by_one(task, examples):
    def batches(**options):
        train = {"batch_size": 5, "examples": examples, "replay": 7}
        model = {"loop": {"kind": "aligned"}}
        config = TrialConfig(task=task, model=model, train=train, stages=[{}] * 3, budget={"steps": 20})
        stream = Stream(Splits(config, Eval()), 3, torch.device("cpu"), **options)
        return [stream.draw(2, 4, step, 1.0)[0].parts() for step in range(7, 35)]

    torch.testing.assert_close(batches(), batches(steps_at_once=1))


HOPS = {"task": {"kind": "pointer", "states": 8, "max_hops": 1}, "budget": {"steps": 2}}


def test_an_aligned_loop_replays_the_earlier_stages_difficulty():
    stages, model = [{"task": {"hops": 2}}, {"task": {"hops": 5}}], {"loop": {"kind": "aligned"}}
    stream = Stream(
        Splits(TrialConfig(**HOPS, model=model, stages=stages, train={"replay": 9}), Eval()), 0, torch.device("cpu")
    )
    assert Counter((stream.draw(1, 0, 0, 1.0)[0].tokens[:, -2] - 7).tolist()) == {5: 48, 2: 16}


def test_shortcuts_and_the_report_know_the_hardest_stage(tmp_path):
    evaluation = {"examples": 16, "test": [{"mapping": "cycle", "hops": [3, 12]}]}
    settings = {"model": {"width": 8}, "train": {}, "arms": {"a": {}}, "stages": [{}, {"task": {"max_hops": 4}}]}
    results = Results(drive(write_space(tmp_path, **HOPS, **settings, eval=evaluation), tmp_path))
    assert beyond_training(results, "a") == ["cycle_hops_12"]
    assert by_slice(results).tables[0].rows[-1][-1] == "1.000 (stop_after_4), so it cannot be judged"


def test_a_diverged_trial_does_not_pass_for_one_that_forgets_nothing(tmp_path):
    flags = ["train.lr=1e12", "confirm.metric=test/stage_0.after_2/task_accuracy"]
    results = Results(drive(staged_space(tmp_path), tmp_path, flags))
    assert results.summaries["test/performance_maintenance"]["a"].estimate.values == (-1, -1)
    assert results.headline


def test_the_best_unroll_count_is_picked_among_those_that_have_the_measure(monkeypatch):
    def scores(**values):
        return {
            suffix: {f"{name}/accuracy": Score(v, 1, 0) for name, v in own.items()} for suffix, own in values.items()
        }

    trainer = Trainer(Assignment(config(), 0, Eval(examples=2)), torch.device("cpu"))
    evaluator = trainer.evaluator
    monkeypatch.setattr(
        evaluator, "by_unrolls", lambda *_: scores(one={"a": 0.1, "b": 0.2}, two={"a": 0.9}, six={"b": 1})
    )
    test = scores(one={"a": 1.0, "b": 0.3}, two={"a": 0.5}, six={})
    assert (
        evaluator._at_best_unrolls(Slice("", trainer.config.task, 2), test) == scores(best={"a": 0.5, "b": 0.3})["best"]
    )
