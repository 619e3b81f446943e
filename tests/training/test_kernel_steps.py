"""Many steps in one call of the kernel."""

import pytest
import torch
from test_captured import LOOPS, POINTER, TASKS

from models.fast.kernel.optimizer import KernelUpdate
from search_spaces.spec.schema import Eval
from study.training import trainer as trainers
from study.training.interface import Assignment
from study.training.steps.kernel_steps import KernelSteps
from study.training.steps.step import Updates

CASES = {
    **{name: {"task": task, "model": model} for name, (task, model) in TASKS.items()},
    **{
        name: {"model": model, "train": train}
        for name, (model, train) in LOOPS.items()
        if not train.keys() & {"progressive", "segments"} and model["loop"].get("kind") != "halting"
    },
    "scratchpad": {"task": {**POINTER, "scratchpad": True}},
    "curriculum": {"model": {"loop": {"kind": "aligned"}}, "train": {"curriculum": 0.5}},
    "replay": {"task": {"kind": "lego"}, "train": {"replay": 9, "examples": 30}, "stages": [{}, {}]},
}


def trainer(task=POINTER, model=(), train=(), stages=(), steps=30):
    config = {
        "task": task,
        "model": {"width": 16, "zero_init": False, **dict(model)},
        "train": {"batch_size": 5, "optimizer": "muon", **dict(train)},
        "budget": {"steps": steps},
        "stages": list(stages),
    }
    return trainers.Trainer(Assignment(config, 0, Eval(examples=6, times=2), objective="val/loss"), torch.device("cpu"))


@pytest.mark.parametrize("name", CASES)
def test_many_steps_in_one_call_give_exactly_the_numbers_of_single_ones(name, monkeypatch):
    together = trainer(**CASES[name])
    results = list(together.run())
    monkeypatch.setattr(trainers, "kernel_can_take_steps", lambda *_: False)
    single = trainer(**CASES[name])
    assert results == list(single.run())
    assert together.checkpoint().to_bytes() == single.checkpoint().to_bytes()
    assert (type(together.updates), type(single.updates)) == (KernelSteps, Updates)


def test_a_call_takes_as_many_steps_as_fit_its_time(monkeypatch):
    """On a clock by which a step takes a millisecond."""
    counts = []
    take_steps = KernelUpdate.take_steps

    def counted(update, steps, *others):
        counts.append(len(steps))
        take_steps(update, steps, *others)

    monkeypatch.setattr(KernelUpdate, "take_steps", counted)
    monkeypatch.setattr("study.training.steps.kernel_steps.perf_counter", lambda: sum(counts) / 1000)
    trainer(steps=1000).train_steps(400)
    assert sum(counts) == 400
    assert 20 <= max(counts) <= 100
