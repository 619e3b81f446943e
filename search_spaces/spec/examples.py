"""Where a split's examples come from, if they are not generated."""

from dataclasses import dataclass
from functools import partial

from search_spaces.spec.schema import Eval
from tasks.base import Task
from tasks.draws import Split
from tasks.errors import BadInput
from tasks.reading.data_file import DataFile
from tasks.reading.examples import Examples
from tasks.reading.files import Files, base_name

SCORED: tuple[Split, ...] = ("val", "test")
SPLIT_NAMES: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}
DATA_KEYS: dict[Split, str] = {"train": "train.data", "val": "eval.val_data", "test": "eval.test_data"}


@dataclass(frozen=True)
class Data:
    """The source of a split's examples: a whole file, or the split's part of the training file."""

    file: str
    split: Split
    cut_off: tuple[Split, ...] = ()
    """The splits that have no file of their own, and so are cut from this file."""

    @property
    def name(self) -> str:
        """The file or its part in words, for messages."""
        name = base_name(self.file)
        return f"the {SPLIT_NAMES[self.split]} part of {name}" if self.cut_off else name


def data_of(task: Task, split: Split, evaluation: Eval, training_file: str | None = None) -> Data | None:
    """The file, or the part of one, that a split's examples come from. None if they are generated.

    A task that generates nothing cuts a split that has no file from its training file.
    """
    own: dict[Split, str | None] = {"train": training_file, "val": evaluation.val_data, "test": evaluation.test_data}
    file = own[split]
    if task.generates():
        return Data(str(file), split) if file else None
    if file and split != "train":
        return Data(str(file), split)
    cut_off = tuple(each for each in SCORED if not own[each])
    return Data(str(task.training_file), split, cut_off)


def examples_of(task: Task, data: Data, files: Files) -> Examples:
    """The examples in `data`, as the task reads them. They are cached in `files`."""
    whole = task.examples_in(DataFile.among(files, data.file))

    def portion() -> Examples:
        split_of = partial(task.plain().split_of, layout=task.plain().layout())
        examples = whole.portion(data.split, data.cut_off, split_of)
        if not len(examples):
            keys = " and ".join(DATA_KEYS[split] for split in data.cut_off)
            raise BadInput(f"{whole.source} is too small to split: {data.name} is empty. Give files in {keys}.")
        return examples

    return files.once(("portion", whole, data), portion)


def training_set(task: Task, data: Data, files: Files) -> Examples:
    """The examples in `data`. Raises BadInput if they lack a difficulty that the task trains on."""
    examples = examples_of(task, data, files)
    for level in task.levels():
        if level not in examples.rows_by_level:
            raise BadInput(f"{data.name} has no example of difficulty {level}, which the task trains on.")
    return examples


def agrees_with_the_solver(task: Task, data: Data, files: Files) -> bool:
    """Whether every example of a study's file has the targets that the task would give it, if it has a solver."""
    examples = examples_of(task, data, files)
    pieces = (piece for level in examples.rows_by_level for piece in examples.pieces(level))
    about = ("agrees", data.file, task.plain())
    return not task.has_a_solver() or files.once(about, lambda: all(map(task.plain().agrees_with, pieces)))
