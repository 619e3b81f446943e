"""A measure's direction and bounds come from its declaration, and a guess is called one."""

import math

import pytest
from support import command, command_json, drive, trials_of

from search_spaces.spec.metrics import Metric
from search_spaces.validate.space import read_space
from study import api
from study.plugin import Measure
from tasks.errors import BadInput

PLUGIN = """
from typing import Literal, NamedTuple

import torch

from study.plugin import Answers, Batch, Layout, Measure, Task


class Bits(NamedTuple):
    bits: torch.Tensor


class FirstBit(Task):
    kind: Literal["first_bit"] = "first_bit"

    def layout(self):
        return Layout(vocabulary=2, length=14, classes=2)

    def draw(self, draws, levels):
        return Bits(draws.integers(2, 14))

    def encode(self, problems, layout, levels):
        return Batch(problems.bits, problems.bits[:, :1])

    def solve(self, problem):
        return problem.bits[:1]

    def shortcuts(self, problems, levels, trained):
        return {"last_bit": Answers(problems.bits[:, -1:]), "opposite": Answers(1 - problems.bits[:, :1])}

    def score(self, problems, targets, answers, levels):
        right = (answers.tokens == targets).all(dim=1).float()
        return {"accuracy": right, "error": 1 - right, "saved_loss": right}
"""
DECLARATION = """
    def measures(self):
        return {"error": Measure(better="lower", bounds=(0, 1)), "saved_loss": Measure("higher")}
"""
SPACE = """
plugin: first_bit.py
budget: {steps: 150}
task: {kind: first_bit}
model: {width: 8, heads: 1}
eval: {examples: 200, times: 1}
asha: false
arms:
  trained: {train: {lr: {choice: [2e-2, 1e-9]}}}
  untrained: {train: {lr: 1e-9}}
confirm: {seeds: 4, metric: test/error}
"""


def space(home, declaration=""):
    (home / "first_bit.py").write_text(PLUGIN + declaration)
    (home / "space.yaml").write_text(SPACE)
    return home / "space.yaml"


@pytest.mark.slow
def test_a_guessed_direction_is_called_a_guess_until_a_mode_settles_it(tmp_path, capsys):
    folder = drive(space(tmp_path), tmp_path)
    guess = "Nothing declares which way test/error is better, so higher counts as better. Set confirm.mode"
    out = command(capsys, "report", folder.path)[1]
    assert "the configuration found for trained loses to untrained" in out
    assert guess in out
    assert guess in (folder.path / "report.html").read_text()
    assert (
        guess in command(capsys, "launch", "--space", tmp_path / "space.yaml", "--out", tmp_path, "--name", "tiny")[2]
    )

    trials = trials_of(folder)
    drive(space(tmp_path), tmp_path, ["confirm.mode=min"])
    out = command(capsys, "report", folder.path)[1]
    assert "untrained loses to the configuration found for trained" in out
    assert "Nothing declares" not in out
    assert trials_of(folder) == trials


@pytest.mark.parametrize("objective", ["val/error", "val/saved_loss"])
def test_a_declared_measure_leads_the_search_the_verdict_the_interval_and_the_shortcut(tmp_path, capsys, objective):
    folder = drive(space(tmp_path, DECLARATION), tmp_path, [f"objective.metric={objective}"])
    assert folder.snapshot().trial("trained").settings["train.lr"] == 2e-2
    assert command_json(capsys, "status", folder.path)["arms"]["trained"]["objective"] == (objective != "val/error")

    study = api.open_study(folder.path)
    assert "untrained loses to the configuration found for trained" in study.verdicts()[0]
    arm = command_json(capsys, "report", folder.path)["arms"]["trained"]
    assert (arm["mean"], arm["shortcut_name"], arm["clears_shortcut"]) == (0, "last_bit", True)
    assert arm["low"] == pytest.approx(0, abs=1e-12)
    assert 0.01 < arm["high"] < 0.03
    assert "Nothing declares" not in (folder.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "better", "bounds"),
    [
        ("test/digit_accuracy", "higher", (0, 1)),
        ("val/far/hinge_loss", "lower", (0, math.inf)),
        ("test/tokens_to_threshold", "lower", (0, math.inf)),
        ("test/own_repeat_rate", "lower", (0, 1)),
        ("test/error", "higher", (-math.inf, math.inf)),
    ],
)
def test_an_undeclared_measure_is_read_as_version_0_1_read_it(name, better, bounds):
    assert Metric.of(name, {}) == Metric(name, Measure(better, bounds), declared=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"lower"', '"less"', r"first_bit\.py, line \d+: ValueError: better is 'less'"),
        ("(0, 1)", "(1, 0)", "a lower and a higher number"),
        ('Measure("higher")', '"higher"', "should give names without a slice, as in"),
        ('"error"', '"odd/error"', "without a slice"),
        ('"error"', '"eror"', r"declares eror, which its score does not give\. Did you mean error\?"),
    ],
)
def test_a_wrong_declaration_is_refused(tmp_path, old, new, message):
    with pytest.raises(BadInput, match=message):
        read_space(space(tmp_path, DECLARATION.replace(old, new)))


def test_a_threshold_needs_an_accuracy(tmp_path):
    with pytest.raises(BadInput, match="it should be an accuracy"):
        read_space(space(tmp_path, DECLARATION), settings=["eval.threshold={metric: test/error, value: 0.5}"])
