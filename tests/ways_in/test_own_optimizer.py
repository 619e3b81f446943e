"""A plug-in's optimizer."""

import pytest
import torch
from support import ROOT, command, command_json, drive, resumed_at_every_step, substance, trials_of, write_space

from search_spaces.validate.space import read_space
from study import api
from study.training.interface import Assignment
from study.training.trainer import Trainer

OPTIMIZERS = """
from typing import Literal

import torch

from study.plugin import OptimizerConfig


class TorchsAdamW(OptimizerConfig):
    kind: Literal["torchs"] = "torchs"

    def build(self, groups):
        return torch.optim.AdamW(groups, betas=(0.8, 0.9))


class Whitened(torch.optim.Optimizer):
    '''It has matrix products, a count in Python and a gradient in its state, and gives each weight new memory.'''

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                change = weight.grad + state.get("last", 0)
                state["last"] = weight.grad
                if group["hidden"]:
                    change = change + change @ change.T @ change
                weight.data = weight.data - group["lr"] * change / state["count"]


class WhitenedConfig(OptimizerConfig):
    kind: Literal["whitened"] = "whitened"

    def build(self, groups):
        return Whitened(groups, {})


class Forgetful(OptimizerConfig):
    kind: Literal["forgetful"] = "forgetful"

    def build(self, groups):
        steps = []
        optimizer = torch.optim.SGD(groups)
        optimizer.register_step_pre_hook(lambda *_: steps.append(groups[0].update(lr=1 / (1 + len(steps)))))
        return optimizer


class Partial(OptimizerConfig):
    kind: Literal["partial"] = "partial"

    def build(self, groups):
        return torch.optim.SGD(groups[1:])
"""


def space_of(home, train, **changes):
    (home / "optimizers.py").write_text(OPTIMIZERS)
    settings = {
        "plugin": ["optimizers.py", str(ROOT / "examples" / "lion.py")],
        "model": {"width": 8, "heads": 2, "zero_init": False, "loop": {"unrolls": 2}},
        "train": {"batch_size": 8, "lr": 0.01, **train},
        "arms": None,
        "confirm": {"seeds": 1},
    }
    return write_space(home, **settings | changes)


def trainer_of(space, backend=""):
    valid = read_space(space)
    config = valid.configs_by_arm["main"].configs[0].model_dump(mode="json")
    return Trainer(Assignment(config, 0, valid.space.eval, backend=backend), torch.device("cpu"), valid.files)


def losses(trainer):
    return [result.metrics["val/loss"] for result in trainer.run()]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_torchs_adamw_trains_as_ours_does_with_the_same_betas(tmp_path, backend):
    shared = {"weight_decay": 0.5, "schedule": "cooldown", "ema": 0.5, "clip": 0.1}
    theirs = losses(trainer_of(space_of(tmp_path, {"optimizer": {"kind": "torchs"}, **shared}), backend))
    ours = losses(trainer_of(space_of(tmp_path, {"beta1": 0.8, "beta2": 0.9, **shared}), backend))
    assert theirs == pytest.approx(ours, rel=1e-4)
    assert losses(trainer_of(space_of(tmp_path, shared), backend)) != pytest.approx(ours, rel=1e-4)


@pytest.mark.parametrize("kind", ["lion", "torchs", "whitened"])
def test_it_leaves_the_passes_on_the_kernel_and_ends_the_same_after_a_kill_at_every_step(tmp_path, kind):
    space = space_of(tmp_path, {"optimizer": {"kind": kind}, "ema": 0.5})
    unbroken = trainer_of(space)
    results = list(unbroken.run())
    assert unbroken.backend.name == "kernel"
    assert resumed_at_every_step(lambda: trainer_of(space)) == (results, unbroken.checkpoint().to_bytes())
    reference = losses(trainer_of(space, "reference"))
    assert [result.metrics["val/loss"] for result in results] == pytest.approx(
        reference, rel=0.02 if kind == "lion" else 1e-3
    )


def test_its_matrix_products_are_charged(tmp_path):
    trainer = trainer_of(space_of(tmp_path, {"optimizer": {"kind": "whitened"}}))
    shapes = [(8, 8)] * 4 + [(32, 8), (8, 32)]
    assert trainer.config.update_flops() == sum(4 * rows * rows * columns for rows, columns in shapes)
    list(trainer.run())
    assert trainer.state.flops == 8 * (trainer.config.step_flops(2) + trainer.config.update_flops())


def test_its_settings_are_searched_and_a_killed_study_ends_the_same(tmp_path):
    arms = {
        "lion": {"train": {"optimizer": {"kind": "lion", "beta1": {"uniform": [0.5, 0.9]}}}},
        "any": {"train": {"optimizer": {"choice": ["muon", {"kind": "lion"}, {"kind": "torchs"}]}}},
    }
    space = space_of(tmp_path, {"optimizer": "adamw"}, arms=arms, search={"trials_per_arm": 3})
    folder = drive(space, tmp_path, name="unbroken")
    searched = [trial for trial in trials_of(folder) if trial.phase == "search"]
    assert len({trial.config_id for trial in searched}) == 6
    assert api.open_study(folder.path).trials().filter(arm="lion")["train.optimizer.beta1"].n_unique() == 3
    for _ in range(9):
        killed = drive(space, tmp_path, name="killed", kill_after=7)
    assert substance(killed) == substance(folder)


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (
            {"optimizer": "lion"},
            "train.optimizer is lion, but it should be 'adamw' or 'muon'. The plug-in's is written as",
        ),
        ({"optimizer": {"kind": "loin"}}, "Did you mean lion?"),
        ({"optimizer": {"kind": "lion", "beta": 0.5}}, "train.optimizer.beta (set to 0.5) is not a known key. Did"),
        ({"optimizer": {"kind": "lion"}, "beta1": 0.5}, "train.beta1 (set to 0.5) has no effect"),
        ({"optimizer": {"kind": "partial"}}, "leaves out 6 parameters, which would never train"),
        ({"cooldown": 0.5}, "the schedule is cosine"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, train, cause):
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space_of(tmp_path, train))
    assert status == 2
    assert cause in error


def test_check_finds_an_optimizer_that_remembers_outside_its_state(tmp_path, capsys):
    assert command_json(capsys, "check", ROOT / "examples" / "lion.py")["passed"]
    status, out, _ = command(capsys, "check", space_of(tmp_path, {"optimizer": {"kind": "forgetful"}}))
    assert status == 1
    assert "it takes another step after load_state_dict" in out
