"""What every task must do."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tasks import TASKS
from tasks.base import Answers
from tasks.draws import Draws

EXAMPLES = [
    {"kind": "pointer"},
    {"kind": "pointer", "mapping": "permutation", "states": 5, "max_hops": 9, "hop_token": False},
    {"kind": "pointer", "mapping": "cycle", "states": 2, "hops": 101},
    {"kind": "lego"},
    {"kind": "lego", "group": "z2", "variables": 12, "supervised": 6, "names": 26, "encoding": "published"},
    {"kind": "lego", "experiences": [0, 2], "shared_element": True, "mixed": True},
]


@pytest.fixture(params=EXAMPLES, ids=lambda settings: "-".join(map(str, settings.values())))
def task(request):
    return TASKS[request.param["kind"]](**request.param)


def draw(task, seed=0, split="train", step=0, size=64):
    problems = task.draw(Draws.at(seed, split, step, size), task.levels())
    return problems, task.encode(problems, task.layout(), task.levels())


def test_every_task_has_an_example():
    assert {example["kind"] for example in EXAMPLES} == TASKS.keys()


def test_targets_are_the_solvers(task):
    problems, batch = draw(task)
    for row in range(64):
        problem = type(problems)(*(field[row].tolist() for field in problems))
        assert task.solve(problem) == batch.targets[row].tolist()


def test_a_batch_depends_on_seed_split_and_step_alone(task):
    torch.manual_seed(1)
    first = draw(task)[1].tokens
    torch.manual_seed(2)
    assert torch.equal(first, draw(task)[1].tokens)
    for other in ({"seed": 1}, {"split": "val"}, {"split": "test"}, {"step": 1}):
        assert not torch.equal(first, draw(task, **other)[1].tokens)


def test_an_example_is_the_same_in_any_batch(task):
    assert torch.equal(draw(task, size=64)[1].targets[32:], draw(task, step=1, size=32)[1].targets)


def test_a_batch_fits_the_layout(task):
    layout, (_, batch) = task.layout(), draw(task, size=256)
    assert batch.tokens.shape[1] <= layout.length
    assert batch.tokens.min() >= 0 and batch.tokens.max() < layout.vocabulary
    assert batch.targets.shape == (256, layout.answers) and batch.targets.max() < layout.classes
    assert batch.trace is None or torch.equal(batch.trace[..., -1], batch.targets)
    task.check_fits(layout)


def test_right_answers_score_one_and_wrong_ones_zero(task):
    problems, batch = draw(task)
    wrong = (batch.targets + 1) % task.layout().classes
    for tokens, expected in ((batch.targets, 1), (wrong, 0)):
        assert task.score(problems, batch.targets, Answers(tokens), task.levels())["accuracy"].mean() == expected


def test_shortcuts_answer_in_the_targets_shape(task):
    problems, batch = draw(task)
    shortcuts = task.shortcuts(problems, task.levels(), task.layout())
    assert shortcuts and all(answers.tokens.shape == batch.targets.shape for answers in shortcuts.values())


def test_batches_are_made_on_the_device_without_reading_it(task):
    with FakeTensorMode():  # it raises on a read, and on tensors from two devices
        problems = task.draw(Draws.at(0, "train", 3, 8, "meta"), task.levels())
        batch = task.encode(problems, task.layout(), task.levels())
    assert batch.tokens.device.type == batch.targets.device.type == "meta"
