"""Every pair of task, model, way of training and command: each works, or is refused before anything trains."""

import itertools
import random
from collections import Counter

import pytest
import torch
from support import ROOT, command, command_json, resumed_at_every_step, trials_of, write_space

from search_spaces.validate.space import read_space
from study import api
from study.record.folder import Folder
from study.training.interface import Assignment
from study.training.trainer import Trainer

PLUGIN = [str(ROOT / "examples" / name) for name in ("word_list.py", "looped_gru.py", "lion.py")]
PLUGIN.append(str(ROOT / "tests" / "fixtures" / "own_parts.py"))
SMALL = {"width": 8, "heads": 2}
TASKS = {
    "pointer": {"task": {"kind": "pointer", "states": 5, "max_hops": 2}},
    "lego": {"task": {"kind": "lego"}},
    "path_star": {"task": {"kind": "path_star", "labels": 12}},
    "collatz": {"task": {"kind": "collatz"}},
    "word_problem": {"task": {"kind": "word_problem"}},
    "sudoku": {"task": {"kind": "sudoku", "size": 4, "puzzles": 4}},
    "text": {"task": {"kind": "text", "context": 8}, "train": {"data": str(ROOT / "LICENSE")}},
    "sequences": {"task": {"kind": "sequences"}, "train": {"data": "rows.csv"}},
    "own_generator": {"task": {"kind": "first_in_order", "words": "words.txt"}},
    "own_file": {"task": {"kind": "labelled"}, "train": {"data": "labelled.txt"}},
    "regression": {"task": {"kind": "regression", "points": 6}, "confirm": {"metric": "test/error"}},
}
MODELS = {
    "transformer": SMALL,
    "encoder_decoder": {"kind": "encoder_decoder", **SMALL, "encoder": {"depth": 1}, "decoder": {"depth": 1}},
    "own_subclass": {"kind": "remembering", **SMALL},
    "own_module": {"kind": "recurrent"},
    "own_loop": {"kind": "looped_gru", "width": 8},
}
TWICE = {"unrolls": 2}
TRAININGS = {
    "dense": {"loop": {"kind": "dynamic", "max_unrolls": 3}, "train": {"dense_supervision": True}},
    "aligned": {"loop": {"kind": "aligned", "margin": 1}, "train": {"optimizer": "muon", "ema": 0.5}},
    "act": {"loop": {"kind": "halting", "rule": "act", "max_unrolls": 6}},
    "ponder": {"loop": {"kind": "halting", "max_unrolls": 3}},
    "progressive": {"loop": {"unrolls": 3, "backprop": 2}, "train": {"progressive": 0.5, "micro_batch": 3}},
    "segments": {"loop": TWICE, "train": {"segments": 2, "refill": True}},
    "stages": {"loop": TWICE, "stages": [{}, {"replay": 4}], "train": {"optimizer": {"kind": "lion"}}},
}
COMMANDS = {
    "check": lambda space, study: ["check", space],
    "estimate": lambda space, study: ["launch", "--space", space, "--name", "other", "--estimate"],
    "status": lambda space, study: ["status", study],
    "replay": lambda space, study: ["replay", study, "main"],
    "evaluate": lambda space, study: ["evaluate", study, "main", "--set", "unrolls=[1,3]"],
    "export": lambda space, study: ["export", study, "main"],
}


def cells():
    """Every task with every way of training. The models take turns, so that each meets all of both."""
    for (row, task), (column, training) in itertools.product(enumerate(TASKS), enumerate(TRAININGS)):
        model = list(MODELS)[(row + column) % len(MODELS)]
        yield pytest.param(task, model, training, marks=[] if row == 6 + column % 4 else [pytest.mark.slow])


def space_of(folder, task, model, training):
    generator = random.Random(0)
    words = [" ".join(generator.choices("abc", k=generator.randint(2, 5))) for _ in range(200)]
    (folder / "rows.csv").write_text("".join(["input,target\n", *(f"{word},{word[::-1]}\n" for word in words)]))
    (folder / "labelled.txt").write_text("".join(f"{number:03} {number % 2}\n" for number in range(99)))
    (folder / "words.txt").write_text("a b c d e f g h")
    settings = {
        "plugin": PLUGIN,
        "budget": {"steps": 4},
        "task": TASKS[task]["task"],
        "model": MODELS[model] | {"loop": TRAININGS[training]["loop"]},
        "train": {"batch_size": 4} | TASKS[task].get("train", {}) | TRAININGS[training].get("train", {}),
        "stages": TRAININGS[training].get("stages"),
        "eval": {"times": 1, "examples": 8},
        "arms": None,
        "confirm": {"seeds": 1} | TASKS[task].get("confirm", {}),
    }
    return write_space(folder, **settings)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All share one store of MLflow's, as making one is slow."""
    return tmp_path_factory.mktemp("runs")


def test_the_cells_hold_every_pair():
    for places in itertools.combinations(range(3), 2):
        sizes = [len((TASKS, MODELS, TRAININGS)[place]) for place in places]
        assert len(Counter(tuple(cell.values[place] for place in places) for cell in cells())) == sizes[0] * sizes[1]


@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize(("task", "model", "training"), list(cells()))
def test_a_cell_works_with_every_command_or_is_refused_before_training(tmp_path, runs, capsys, task, model, training):
    space = space_of(tmp_path, task, model, training)
    folder = Folder(runs / f"{task}-{model}-{training}")
    status, _, error = command(capsys, "launch", "--space", space, "--out", runs, "--name", folder.path.name)
    if status == 2:
        assert "has no valid configuration" in error  # which a failed check or a crash is not
        assert not trials_of(folder)
        return
    assert status == 0, error
    assert "warning" not in error
    for name, arguments in COMMANDS.items():
        status, out, error = command(capsys, *arguments(space, folder.path))
        assert status == 0, (name, out, error)
    study = api.open_study(folder.path)
    examples = study.examples("main")
    predicted = study.load_model("main").predict(examples.drop("unrolls"))
    if task == "regression":
        torch.testing.assert_close(torch.tensor(predicted), torch.tensor(examples["answer"].to_list()))
    else:
        assert predicted == examples["answer"].to_list()


def test_a_network_that_is_built_in_eval_mode_trains_with_dropout_from_its_first_step(tmp_path):
    valid = read_space(space_of(tmp_path, "pointer", "own_module", "dense"))
    assignment = Assignment(valid.configs_by_arm["main"].configs[0].model_dump(mode="json"), 0, valid.space.eval)

    def trainer():
        return Trainer(assignment, torch.device("cpu"), valid.files)

    assert trainer().model.dropout.training
    assert resumed_at_every_step(trainer)[0] == list(trainer().run())


@pytest.mark.parametrize("flag", ["model.loop={unrolls: 4}", "eval.test=[{unrolls: [1, 2]}]"])
def test_an_unroll_count_that_the_network_ignores_is_refused(tmp_path, capsys, flag):
    model = {"kind": "recurrent", "is_looped": False}
    space = write_space(tmp_path, plugin=PLUGIN, model=model, arms=None, eval={})
    assert command_json(capsys, "launch", "--dry-run", "--space", space)
    status, _, error = command(capsys, "launch", "--dry-run", "--space", space, "--set", flag)
    assert status == 2
    assert "has no effect in the arm main: its network gives the same logits for 1 unroll" in error
