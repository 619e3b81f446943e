"""Nothing trains on a problem that is scored."""

import itertools
from dataclasses import replace

import pytest
import torch
import yaml
from support import command, drive, trials_of

from search_spaces.load.catalog import shipped
from search_spaces.spec.schema import Eval
from search_spaces.spec.slices import slices, stage_slices
from search_spaces.spec.splits import Splits
from search_spaces.spec.trial import TrialConfig
from search_spaces.validate.space import read_space
from study import api
from study.training.scoring.eval_batches import eval_batches
from study.training.steps.kernel_steps import KernelSteps
from study.training.steps.step import Updates
from study.training.steps.stream import Stream
from tasks.collatz import Collatz
from tasks.errors import BadInput

# Its problems hold bits that the model is not shown, and the shortest have only two forms.
PLUGIN = """
from typing import Literal, NamedTuple

import torch

from study.plugin import Answers, Batch, Layout, Task


class Bits(NamedTuple):
    bits: torch.Tensor
    length: torch.Tensor


class Parity(Task):
    kind: Literal["short_parity"] = "short_parity"
    longest: int = 4
    shortest: int = 1

    def levels(self):
        return range(self.shortest, self.longest + 1)

    def layout(self):
        return Layout(vocabulary=3, length=self.longest, classes=2, hardest=self.longest)

    def draw(self, draws, levels):
        return Bits(draws.integers(2, self.longest), levels.start + draws.integers(len(levels), 1)[:, 0])

    def encode(self, problems, layout, levels):
        bits = torch.nn.functional.pad(problems.bits, (0, layout.length - self.longest))
        shown = torch.arange(layout.length, device=bits.device) < problems.length[:, None]
        return Batch(bits.where(shown, 2), (bits * shown).sum(1, keepdim=True) % 2, difficulty=problems.length)

    def solve(self, problem):
        return [sum(problem.bits[: problem.length]) % 2]

    def shortcuts(self, problems, levels, trained):
        return {"first_bit": Answers(problems.bits[:, :1])}
"""


def space_of(home, **settings):
    (home / "parity.py").write_text(PLUGIN)
    small = {"budget": {"steps": 30}, "model": {"width": 8}, "confirm": {"seeds": 1}}
    (home / "small.yaml").write_text(yaml.safe_dump(small | settings))
    return home / "small.yaml"


def inputs(batch):
    return set(map(tuple, batch.tokens.flatten(1).tolist()))


@pytest.fixture
def trained(monkeypatch):
    """The inputs that get a gradient."""
    seen = set()

    def watch(kind, take):
        def watched(updates, rows, *arguments):
            seen.update(inputs(rows.batch()))
            return take(updates, rows, *arguments)

        monkeypatch.setattr(kind, "take", watched)

    for kind in (Updates, KernelSteps):
        watch(kind, kind.take)
    return seen


def scored(folder, split):
    snapshot = folder.snapshot()
    config = TrialConfig.of(snapshot.trials[0].config, snapshot.files)
    splits = Splits(config, snapshot.study.space.eval, snapshot.files)
    parts = slices(config.task, splits.evaluation, split)
    batches = (each for part in parts for each in eval_batches(part, splits, split) if not each.trained_on)
    return set().union(*(inputs(each.batch) for each in batches))


@pytest.mark.parametrize(
    ("task", "problems", "test"),
    [
        ({"kind": "short_parity", "shortest": 2, "longest": 2}, 4, []),
        ({"kind": "short_parity", "shortest": 4}, 16, []),
        ({"kind": "short_parity", "longest": 6}, 126, [{"longest": 3}]),
        ({"kind": "word_problem", "group": "z2"}, 256, []),
        ({"kind": "pointer", "states": 3, "max_hops": 2}, 162, []),
        ({"kind": "collatz", "largest": 55}, 55, []),
    ],
)
def test_a_small_task_is_shared_out_whole_with_no_split_empty(tmp_path, trained, task, problems, test):
    folder = drive(space_of(tmp_path, plugin="parity.py", task=task, eval={"test": test}), tmp_path)
    splits = [trained, scored(folder, "val"), scored(folder, "test")]
    assert all(splits)
    assert sum(map(len, splits)) == len(set().union(*splits)) == problems
    assert trials_of(folder)[0].scores["test/accuracy"].examples == len(splits[2])
    assert f"{len(splits[2])} for test" in " ".join(folder.snapshot().study.data_notes)


def test_a_task_of_two_problems_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no problem to hold out for val: the task has too few"):
        drive(space_of(tmp_path, plugin="parity.py", task={"kind": "short_parity", "longest": 1}), tmp_path)


# What makes two problems of a shipped task the same, written apart from the tasks.
SAME = {
    "pointer": lambda p: (tuple(p.table), p.start),
    "lego": lambda p: (tuple(p.names), p.first, tuple(p.operations)),
    "path_star": lambda p: (frozenset(map(tuple, p.edges)) - {(-1, -1)}, p.goal),
    "collatz": lambda p: p.n,
    "word_problem": lambda p: tuple(p.elements[: p.length]),
    "regression": lambda p: tuple(p.y),
}
SMALLER = {
    "pointer": {"states": 4},
    "lego": {"names": 3, "variables": 3, "supervised": 2},
    "path_star": {"labels": 7, "degree": 2, "length": 4, "min_length": 3},
    "collatz": {"largest": 500},
    "word_problem": {"group": "z2", "length": 7, "min_length": 1},
}


def identities(kind, problems):
    return [SAME[kind](type(problems)(*row)) for row in zip(*(field.tolist() for field in problems), strict=True)]


def shared(config, evaluation, monkeypatch):
    """How many scored problems a trial's stream has in some steps of each stage."""
    kind = config.task.kind
    splits = Splits(config, evaluation)
    held_out = set()
    for split in ("val", "test"):
        for part in [*slices(config.task, evaluation, split), *stage_slices(config, evaluation, 0)]:
            for each in eval_batches(part, splits, split):
                held_out.update(() if each.trained_on else identities(kind, each.problems))
    met = set()
    encode = type(config.task).encode

    def watched(task, problems, *arguments):
        met.update(identities(kind, problems))
        return encode(task, problems, *arguments)

    stream = Stream(splits, 0, torch.device("cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(type(config.task), "encode", watched)
        for stage in range(len(config.stage_ends)):
            stream.draw(stage, 0, 0, 1.0)
    assert met
    assert held_out
    return len(met & held_out)


WITH_TESTS_OF_THEIR_OWN = {"looped_lm", "loop_worth", "retrofit", "sudoku"}


@pytest.mark.parametrize("name", sorted(shipped().keys() - WITH_TESTS_OF_THEIR_OWN))
def test_no_shipped_space_trains_on_a_problem_that_it_scores(name, monkeypatch):
    valid = read_space(name)
    unlike = {str(found.configs[0].stage_tasks()): found.configs[0] for found in valid.configs_by_arm.values()}
    for config in itertools.islice(unlike.values(), 6):
        assert shared(config, valid.space.eval, monkeypatch) == 0


@pytest.mark.parametrize("kind", SMALLER)
@pytest.mark.parametrize("train", [{}, {"examples": 300, "replay": 50}])
def test_nor_does_a_shipped_task_that_is_small_enough_for_plain_streams_to_meet(kind, train, monkeypatch):
    config = TrialConfig(
        task={"kind": kind, **SMALLER[kind]}, model={}, train=train, stages=[{}, {}], budget={"steps": 64}
    )
    assert shared(config, Eval(seed=5), monkeypatch) == 0

    # The control holds nothing out. Collatz's generator keeps its splits apart by itself, so it is kept from that too.
    slots = Collatz._slots
    monkeypatch.setattr(Collatz, "_slots", lambda task, split: slots(task, "test"))
    assert shared(config, Eval(splits="streams"), monkeypatch) > 0


def test_an_example_is_a_function_of_its_number_and_the_test_is_the_same_in_any_presentation():
    def splits_of(**task):
        return Splits(TrialConfig(task={"kind": "pointer", "states": 4, **task}, model={}, budget={"steps": 1}), Eval())

    splits = splits_of()
    task = splits.config.task
    numbers = torch.randperm(3000)
    whole = splits.draw_for_training(task, 3, torch.arange(3000), task.levels())
    for some in numbers.split(700):
        assert torch.equal(splits.draw_for_training(task, 3, some, task.levels()).table, whole.table[some])
    shown_otherwise = splits_of(scratchpad=True, hop_token=False)
    assert torch.equal(
        splits.scored_numbers(task, "test", 2, 50),
        shown_otherwise.scored_numbers(shown_otherwise.config.task, "test", 2, 50),
    )


def integers(home, name, numbers):
    (home / name).write_text("\n".join(map(str, ["n", *numbers])))
    return name


COLLATZ = {"kind": "collatz", "largest": 200}


def test_a_test_file_takes_its_problems_out_of_training_and_validation(tmp_path, trained):
    evaluation = {"test_data": integers(tmp_path, "some.csv", [*range(1, 151), 7])}
    folder = drive(space_of(tmp_path, task=COLLATZ, eval=evaluation), tmp_path)
    assert len(trained) == 35
    assert len(scored(folder, "val")) == 5
    assert len(scored(folder, "test")) == 150
    assert len(trained | scored(folder, "val") | scored(folder, "test")) == 190
    assert "1 of the 151 rows of some.csv repeat" in " ".join(folder.snapshot().study.data_notes)


def test_generated_splits_give_way_to_a_training_file(tmp_path, trained):
    train = {"data": integers(tmp_path, "train.csv", range(1, 151))}
    folder = drive(space_of(tmp_path, task=COLLATZ, train=train), tmp_path)
    assert len(trained) == 150
    assert len(scored(folder, "test") - trained) == 10


def test_a_row_of_two_files_is_left_to_the_test(tmp_path, trained):
    train = {"data": integers(tmp_path, "train.csv", range(1, 101))}
    evaluation = {
        "val_data": integers(tmp_path, "val.csv", range(91, 121)),
        "test_data": integers(tmp_path, "test.csv", [1, 2, 120, 130]),
    }
    folder = drive(space_of(tmp_path, task=COLLATZ, train=train, eval=evaluation), tmp_path)
    splits = [trained, scored(folder, "val"), scored(folder, "test")]
    assert list(map(len, splits)) == [88, 29, 4]
    assert len(set().union(*splits)) == 121
    assert folder.snapshot().study.data_notes == [
        "12 of the 100 rows of train.csv are also validation or test examples, and are left out of training.",
        "1 of the 30 rows of val.csv are also test examples, and are left out of validation.",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval": {"test_data": "all.csv"}}, "nothing left to train on"),
        ({"eval": {"test_data": "all.csv"}, "train": {"data": "all.csv"}}, "nothing left to train on"),
        ({"train": {"data": "all.csv"}}, "no problem to hold out for val: every problem is in all.csv"),
    ],
)
def test_a_file_of_every_problem_is_refused(tmp_path, capsys, settings, message):
    integers(tmp_path, "all.csv", range(1, 201))
    status, _, err = command(capsys, "launch", "--space", space_of(tmp_path, task=COLLATZ, **settings))
    assert status == 2
    assert message in err


def test_shorter_words_are_called_trained_on_and_stay_out_of_the_verdicts_metric(tmp_path):
    space = space_of(tmp_path, task={"kind": "word_problem", "length": 4, "min_length": 2}, eval={"examples": 60})
    folder = drive(space, tmp_path)
    scores = trials_of(folder)[0].scores
    assert replace(scores["test/accuracy"], by_example="") == scores["test/length_4/accuracy"]
    assert scores["test/accuracy"].examples == 60
    study = api.open_study(folder.path)
    assert set(study.summary().filter("trained_on")["metric"]) == {"test/length_2/accuracy", "test/length_3/accuracy"}
    assert {example["length"] for example in study.examples("main")["input"]} == {4}
    assert (
        "trained on, as the task&#39;s protocol has it: test/length_2 and test/length_3" in study.report().read_text()
    )


@pytest.mark.parametrize(
    ("task", "donor"),
    [
        (COLLATZ, {"train": {"data": "some.csv"}}),
        ({"kind": "word_problem", "length": 4}, {"task": {"length": 5}}),
    ],
)
def test_a_donor_that_would_train_on_the_borrowers_test_is_refused(tmp_path, task, donor):
    integers(tmp_path, "some.csv", range(1, 100))
    arms = {"donor": donor, "borrower": {"stages": [{"borrow": {"looped": {"arm": "donor"}}}]}}
    with pytest.raises(BadInput, match="borrows from the arm donor, which trains on test examples"):
        drive(space_of(tmp_path, task=task, arms=arms, model={"width": 8, "positions": "alibi"}), tmp_path)


def test_so_is_a_checkpoint_that_was_trained_on_it(tmp_path, capsys):
    task = {"kind": "word_problem", "group": "z2"}
    outcomes = []
    for splits in ("held_out", "streams"):
        donor = drive(space_of(tmp_path, task=task, eval={"splits": splits}), tmp_path / splits)
        file = str(donor.path / trials_of(donor)[0].checkpoints[-1].path)
        space = space_of(tmp_path, task=task, stages=[{"borrow": {"looped": {"file": file}}}])
        outcomes.append(command(capsys, "launch", "--space", space, "--dry-run"))
    assert [status for status, *_ in outcomes] == [0, 2]
    assert "which trains on 34 of the 34 test" in outcomes[1][2]
