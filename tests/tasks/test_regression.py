import pytest
import torch
from support import command, drive, trials_of, write_space

from search_spaces.spec.schema import Eval
from search_spaces.spec.trial import TrialConfig
from study import api
from study.training.interface import Assignment
from study.training.trainer import Trainer
from tasks.answers import Answers
from tasks.draws import Draws
from tasks.regression import Regression

SPACE = {
    "task": {"kind": "regression", "dimensions": 2, "points": 5},
    "model": {"width": 16, "heads": 2, "positions": "rotary", "loop": {"unrolls": 2}},
    "train": {"batch_size": 16},
    "eval": {"examples": 8, "times": 1},
    "arms": {"main": {}},
    "confirm": {"seeds": 1, "metric": "test/error"},
}


def test_the_shortcuts_have_the_errors_that_theory_gives():
    task = Regression()
    problems = task.draw(Draws.at(0, "test", 0, 40_000), task.levels())
    errors = {
        name: float(task.score(problems, problems.y, answers, task.levels())["error"].mean())
        for name, answers in task.shortcuts(problems, task.levels(), task.layout()).items()
    }
    assert errors["zero"] == pytest.approx(1, rel=0.04)
    assert errors["one_gradient_step"] == pytest.approx(5 / 11, rel=0.06)
    assert errors["one_tuned_gradient_step"] == pytest.approx(5 / 16, rel=0.06)


def test_the_nearest_three_are_earlier_points():
    task = Regression(dimensions=1, points=5)
    problems, _ = task.parse({"x": [[0.0], [9.0], [1.0], [2.0], [0.5]], "y": [1, 50, 2, 6]}, task.layout())
    nearest = task.shortcuts(problems, task.levels(), task.layout())["nearest_3"].tokens
    assert nearest[0].tolist() == pytest.approx([0, 1, 25.5, 53 / 3, 3])


def test_the_error_is_that_of_the_last_point_over_the_dimensions():
    task = Regression(dimensions=2, points=3)
    problems = task.draw(Draws.at(0, "test", 0, 1), task.levels())
    scores = task.score(problems, problems.y, Answers(problems.y + torch.tensor([1.0, 2.0, 3.0])), task.levels())
    expected = {"error": 4.5, "point_1/error": 0.5, "point_2/error": 2, "point_3/error": 4.5}
    assert {name: float(value) for name, value in scores.items()} == pytest.approx(expected)


def test_problems_with_the_same_tokens_are_told_apart_by_their_values():
    task = Regression()
    splits = task.split_of(task.draw(Draws.at(0, "train", 0, 2000), task.levels()), task.layout())
    assert (splits.bincount() / 2000).tolist() == pytest.approx([0.8, 0.1, 0.1], abs=0.03)


@pytest.mark.parametrize(("scale", "outcome"), [(1000, "completed"), (0, "diverged")])
def test_divergence_is_judged_against_the_loss_of_outputs_of_zero(scale, outcome):
    settings = {key: SPACE[key] for key in ("task", "model")} | {"train": {"lr": 1e-3 if scale else 1e3}}
    settings["task"] = settings["task"] | {"noise": scale}
    config = TrialConfig(**settings, budget={"steps": 6})
    trainer = Trainer(Assignment(config.model_dump(mode="json"), 0, Eval(examples=8, times=1)), torch.device("cpu"))
    assert trainer.advance().outcome == outcome


def test_a_loop_learns_it_on_the_kernel_and_predicts_a_new_point(tmp_path):
    train = {"batch_size": 32, "optimizer": "muon", "lr": 0.015}
    changes = {"train": train, "budget": {"steps": 1200}, "eval": {"examples": 256, "times": 1}}
    changes["model"] = SPACE["model"] | {"width": 24, "mlp_ratio": 2, "loop": {"unrolls": 3}}
    folder = drive(write_space(tmp_path, **SPACE | changes), tmp_path)
    [trial] = trials_of(folder)
    assert trial.backend == "kernel"
    assert trial.scores["test/error"].value < trial.scores["test/error"].shortcut / 2
    model = api.open_study(folder.path).load_model("main")
    [answers] = model.predict([{"x": [[1, 0], [0, 1], [1, -1], [-1, 0.5], [1, 1]], "y": [1, 0.5, 0.5, -0.75]}])
    assert answers[-1] == pytest.approx(1.5, abs=0.5)
    with pytest.raises(api.BadInput, match="a list of points with 2 numbers each"):
        model.predict([{"x": [[1, 0, 0]], "y": []}])


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("eval.test=[{temperature: 1}]", "needs the chances of classes"),
        ("eval.test=[{exit: {kl: 0.1}}]", "needs the chances of classes"),
        ("eval.test=[{dimensions: 3}]", "dimensions would be 3"),
        ("train={segments: 2, refill: true}", "which real answers never are"),
    ],
)
def test_what_needs_classes_is_refused_with_the_reason(tmp_path, capsys, flag, cause):
    status, _, error = command(capsys, "launch", "--dry-run", "--space", write_space(tmp_path, **SPACE), "--set", flag)
    assert status == 2
    assert cause in error


@pytest.mark.parametrize("loss", ["(outputs[..., 0] ** 2 - 1e-9 * targets).abs()", "outputs[..., 0] / outputs[..., 0]"])
def test_a_loss_that_is_tiny_or_undefined_at_outputs_of_zero_is_no_divergence(tmp_path, loss):
    (tmp_path / "own.py").write_text(
        "from typing import Literal\n"
        "from tasks.regression import Regression\n"
        "class Own(Regression):\n"
        "    kind: Literal['own'] = 'own'\n"
        f"    def loss(self, outputs, targets): return {loss}\n"
    )
    folder = drive(write_space(tmp_path, **SPACE | {"plugin": "own.py", "task": {"kind": "own"}}), tmp_path)
    assert [trial.outcome for trial in trials_of(folder)] == ["completed"]
