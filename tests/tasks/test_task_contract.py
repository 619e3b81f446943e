"""Every task and model keeps the contract, and the contract's checks can fail."""

from dataclasses import replace

import pytest
import torch

from search_spaces.spec.trial import TrialConfig
from study.training import contract
from tasks.answers import Answers
from tasks.catalog import TASKS
from tasks.pointer import Pointer

EXAMPLES = [
    {"kind": "pointer"},
    {"kind": "pointer", "mapping": "permutation", "states": 5, "max_hops": 9, "hop_token": False},
    {"kind": "pointer", "mapping": "cycle", "states": 2, "hops": 101},
    {"kind": "pointer", "scratchpad": True},
    {"kind": "pointer", "max_hops": 60, "hop_digits": 6, "count_loss": True, "hop_draw": "counting"},
    {"kind": "pointer", "max_hops": 3, "hop_digits": 2, "scratchpad": True},
    *({"kind": "word_problem", "group": group, "length": 7} for group in ("z2", "z60", "a4z5", "a5", "s5")),
    {"kind": "word_problem", "length": 12, "min_length": 1},
    {"kind": "sudoku", "size": 6, "puzzles": 64},
    {"kind": "sudoku", "givens": 60, "puzzles": 64},
    {"kind": "regression"},
    {"kind": "regression", "dimensions": 1, "points": 2, "noise": 0.5},
    {"kind": "lego"},
    {"kind": "lego", "group": "z2", "variables": 12, "supervised": 6, "names": 26, "encoding": "published"},
    {"kind": "lego", "experiences": [0, 2], "shared_element": True, "mixed": True},
    {"kind": "path_star", "mask": 0.5, "hard_weight": 3, "future_tokens": 2},
    {"kind": "path_star", "degree": 3, "length": 6, "min_length": 3, "reverse": True, "encoding": "compact"},
    {"kind": "path_star", "length": 5, "min_length": 3, "teacherless": True},
    {"kind": "collatz"},
    {"kind": "collatz", "rule": "thirds", "base": 3, "padded": True, "order": "least_first", "largest": 1234},
    {"kind": "collatz", "rule": "lookup", "base": 64, "largest": 10**18},
]


CHECKS = [*contract.TASK_CHECKS, *contract.GENERATOR_CHECKS]


def name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else value.__name__


def test_every_task_has_an_example():
    assert TASKS.keys() - {example["kind"] for example in EXAMPLES} == {"text", "sequences"}  # checked with their files


@pytest.mark.parametrize("check", CHECKS, ids=name)
@pytest.mark.parametrize("settings", EXAMPLES, ids=name)
def test_a_task_keeps_the_contract(settings, check):
    check(TASKS[settings["kind"]](**settings))


@pytest.mark.parametrize("check", contract.MODEL_CHECKS, ids=name)
@pytest.mark.parametrize("kind", ["transformer", "encoder_decoder"])
@pytest.mark.parametrize("settings", [EXAMPLES[3], *EXAMPLES[-6:-4], EXAMPLES[-3]], ids=name)
def test_a_model_keeps_the_contract(settings, kind, check):
    model = {"kind": kind, "width": 8, "loop": {"unrolls": 2}}
    check(TrialConfig(task=settings, model=model, train={"dense_supervision": True}, budget={"steps": 1}))


FAULTS = {
    "targets_are_the_solvers": {"solve": lambda self, problem: [problem.start]},
    "a_batch_depends_on_seed_split_and_step_alone": {
        "draw": lambda self, draws, levels: Pointer.draw(self, draws, levels)._replace(start=torch.randint(9, [64]))
    },
    "an_example_is_the_same_in_any_batch": {
        "draw": lambda self, draws, levels: Pointer.draw(self, draws, levels)._replace(
            start=torch.full([draws.size], draws.size // 8)
        )
    },
    "a_batch_fits_the_layout": {"layout": lambda self: replace(Pointer.layout(self), classes=15)},
    "a_batch_has_the_difficulty_asked_for": {
        "draw": lambda self, draws, levels: Pointer.draw(self, draws, self.levels())
    },
    "right_answers_score_one_and_wrong_ones_zero": {"score": lambda self, *_: {"accuracy": torch.ones(1)}},
    "each_answer_has_its_own_loss_and_decision": {"loss": lambda self, outputs, _: outputs.softmax(0)[..., 0]},
    "shortcuts_answer_in_the_targets_shape": {"shortcuts": lambda self, p, *_: {"flat": Answers(p.start)}},
    "batches_are_made_on_the_device_without_reading_it": {
        "disturb": lambda self, batch, draws: replace(batch, tokens=torch.zeros(8, 18))
    },
}


@pytest.mark.parametrize("check", CHECKS, ids=name)
def test_each_check_finds_its_fault(check):
    with pytest.raises(contract.Broken):
        check(type("Faulty", (Pointer,), {"__module__": __name__, **FAULTS[check.__name__]})())
