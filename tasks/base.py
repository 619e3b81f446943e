"""The base class of all tasks: what the trainer needs from a problem."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationInfo, model_validator
from torch import Tensor
from torch.nn import functional as F

from tasks.answers import Answers, Shortcuts
from tasks.batch import IGNORE, Batch, Layout
from tasks.draws import Draws
from tasks.errors import BadInput
from tasks.measures import ACCURACY, SUCCESS_RATE, Measure
from tasks.parsing import Parsed, Records, concatenated, naming_the_first_bad_row
from tasks.reading.content import Write
from tasks.reading.data_file import Context, DataFile
from tasks.reading.examples import Examples
from tasks.reading.files import Files
from tasks.reading.rows import BadRow, Rows
from tasks.reading.tables import Table
from tasks.splits import fingerprints, split_by

T = TypeVar("T")

Continuation = Generator[list[int], Tensor, Any]
"""Yields some tokens, is sent the logits [classes] of the token after them, and so on. It returns the answer."""

_TOLERANCE = 0.01


def is_solved_as(targets: Tensor, solved: Tensor) -> Tensor:
    """Whether each target equals the solver's answer. Real targets need only be close, and IGNORE matches any."""
    if not targets.is_floating_point():
        return targets == solved
    return torch.isclose(targets, solved.type_as(targets), _TOLERANCE, _TOLERANCE) | (solved == IGNORE)


@dataclass(frozen=True)
class _Owner:
    """The study that a task belongs to. Only the training file counts when two tasks are compared."""

    files: Files | None = field(default=None, compare=False)
    training_file: str | None = None
    outside_a_study: Files = field(default_factory=Files, compare=False)


class Task(BaseModel):
    """A problem's settings, with its generator, exact solver, shortcuts and measures.

    A task without `draw` has only the examples of files, and then needs neither `solve` nor `shortcuts`.

    `problems` is the task's own named tuple of tensors, with one example a row. `levels` is the range of
    difficulties in a batch: the steps of work that an example needs, such as its hops.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str

    presentation: ClassVar[frozenset[str]] = frozenset()
    """Settings that change how a problem is shown, and not which problems are asked."""
    splitting: ClassVar[frozenset[str]] = frozenset()
    """Settings that say what is held out. All arms, stages and slices of a study must share them."""
    headings: ClassVar[tuple[str, ...]] = ()
    """The headings that a CSV file of examples may have, as `a,b,c`. `read_line` then gets just those columns."""

    conventions: ClassVar[tuple[Mapping[str, Any], ...]] = ()
    """Alternative settings that a file's targets may follow. If a space leaves them out, its files decide."""
    has_identity: ClassVar[bool] = True
    """False if examples are overlapping windows on one whole, as in text. `apart_from` then holds them out."""

    _owner: _Owner = PrivateAttr(default_factory=_Owner)

    @model_validator(mode="after")
    def _find_owner(self, info: ValidationInfo) -> Self:
        if isinstance(info.context, Context):
            self._owner = _Owner(info.context.files, None if self.generates() else info.context.training_file)
        return self

    @classmethod
    def generates(cls) -> bool:
        """Whether the task generates its own examples, and so needs no file."""
        return cls.draw is not Task.draw

    @classmethod
    def lacking(cls) -> list[str]:
        """The names of the methods that this class must still define."""
        overridden = {name for name in vars(Task) if getattr(cls, name, None) is not getattr(Task, name, None)}
        readers = overridden & {"read_line", "read_rows", "read_file"}
        if readers and not cls.generates():
            return []
        return sorted({"draw", "solve", "shortcuts"} - overridden)

    @property
    def training_file(self) -> DataFile:
        """The file `train.data` of a task without `draw`, whose layout may depend on that file."""
        if self._owner.training_file is None:
            raise BadInput(f"The task {self.kind} needs a file. Name it in train.data, or with --set train.data=FILE.")
        return DataFile.among(self._owner.files, self._owner.training_file)

    @property
    def study_files(self) -> Files:
        """The files of the task's study, or a private store if the task belongs to no study."""
        return self._owner.files or self._owner.outside_a_study

    def once(self, about: Hashable, make: Callable[[], T]) -> T:
        """Returns `make()`, cached for this process.

        `about` is the cache key: it must name all settings and files that the result depends on.
        """
        return self.study_files.once((type(self), about), make)

    def kept(self, about: str, write: Write) -> memoryview:
        """Returns the bytes that `write` writes to a binary file, cached with the study.

        `about` is the cache key. Workers map the study's copy into memory.
        """
        return self.study_files.made(f"{self.kind} {about}", write)

    def __hash__(self) -> int:
        """Hashes the scalar settings. Pydantic's own hash fails on a setting that is a list."""
        values = (getattr(self, name) for name in type(self).model_fields)
        return hash(tuple(value for value in values if isinstance(value, str | int | float)))

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """A validated copy of the task with these settings changed."""
        context = Context(self._owner.files, self._owner.training_file) if self._owner.files else None
        return self.model_validate({**self.model_dump(), **settings}, context=context) if settings else self

    def plain(self) -> Self:
        """A copy of the task with its `presentation` settings at their defaults."""
        fields = type(self).model_fields
        shown = [name for name in self.presentation if not fields[name].is_required()]
        return self.model_copy(update={name: fields[name].get_default(call_default_factory=True) for name in shown})

    @abstractmethod
    def layout(self) -> Layout: ...

    def levels(self) -> range:
        """The difficulties that the task's examples have."""
        return range(1, 2)

    def level_name(self, level: int) -> str:
        """The name of the slice that the examples of one difficulty make."""
        return f"level_{level}"

    def draw(self, draws: Draws, levels: range) -> Any:
        """Generates problems by tensor operations on `draws.device`, without reading a tensor's value.

        The default returns rows of the training file, of any split. Those serve only to show what a problem is like.
        """
        examples = self.examples_in(self.training_file)
        rows = examples.rows_by_level.get(levels.start, range(len(examples)))
        return examples.at(rows.start + draws.integers(len(rows), 1)[:, 0])

    def vary(self, problems: Any, draws: Draws) -> Any:
        """Augments rows of the training file: each becomes a random equivalent problem, as by a symmetry."""
        return problems

    @abstractmethod
    def encode(self, problems: Any, layout: Layout, levels: range) -> Batch:
        """Turns problems into the input and targets of a model that was built for `layout`."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each answer, [examples, answers], from outputs [examples, answers, classes].

        Each answer must be treated by itself, because any subset of them can arrive in any arrangement. No target is
        IGNORE.
        """
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none").view(targets.shape)

    def decide(self, outputs: Tensor) -> Tensor:
        """The answers that `score` gets, [examples, answers], from outputs [examples, answers, classes]."""
        return outputs.argmax(-1)

    @classmethod
    def uses_cross_entropy(cls) -> bool:
        return cls.loss is Task.loss

    @classmethod
    def picks_the_likeliest(cls) -> bool:
        """Whether the task's outputs are logits of classes, so that an answer is their argmax."""
        return cls.decide is Task.decide

    def identity(self, problems: Any, layout: Layout) -> Tensor:
        """A row of whole numbers for each problem, equal exactly where two problems are the same.

        Trailing zeros are ignored. The default is the model's input. Override it if one problem can be shown in several
        ways.
        """
        batch = self.encode(problems, layout, self.levels())
        if batch.values is None:
            return batch.tokens - IGNORE
        bits = batch.values.float().contiguous().view(torch.int32)
        return torch.cat([batch.tokens.flatten(1) - IGNORE, bits.flatten(1)], dim=1)

    def kin(self, problems: Any, layout: Layout) -> Tensor:
        """A row of whole numbers for each problem, equal wherever training on one problem gives the other away.

        Two problems that differ by a symmetry are an example. The default is `identity`.
        """
        return self.identity(problems, layout)

    def split_of(self, problems: Any, layout: Layout) -> Tensor:
        """The split of each problem, [examples]: 0 for training, 1 for validation and 2 for the test."""
        return split_by(fingerprints(self.kin(problems, layout)))

    def trained_on(self, level: int, trained: Layout) -> bool:
        """Whether the protocol scores problems of this difficulty that the model has been trained on."""
        return False

    def disturb(self, batch: Batch, draws: Draws) -> Batch:
        """Adds noise to a training batch. Evaluation has no such noise. `draws` are new at every step."""
        return batch

    def solve(self, problem: Any) -> list[int]:
        """The targets of one problem, whose fields are plain Python, found without the generator's help.

        Real targets need only be close. A target that the problem does not determine is IGNORE.
        """
        raise NotImplementedError

    @classmethod
    def has_a_solver(cls) -> bool:
        return cls.solve is not Task.solve

    def shortcuts(self, problems: Any, levels: range, trained: Layout) -> dict[str, Answers]:
        """The answers of solvers that do not do the task, by name. `trained` is the layout of training."""
        return {}

    def learned_shortcuts(self, training: Examples) -> Shortcuts:
        """Builds the shortcuts that learn from `training`, the part of the training file that the model sees."""
        return lambda problems: {}

    def score(self, problems: Any, targets: Tensor, answers: Answers, levels: range) -> dict[str, Any]:
        """A value per example, or a `Ratio`, for each `MEASURE` or `SLICE/MEASURE`. NaN leaves an example out.

        A model's answers and each shortcut's are scored alike. All examples of one call have the same difficulty.
        """
        right = (answers.tokens == targets) | (targets == IGNORE)
        return {ACCURACY: right.all(dim=1).float()}

    def scores_only_exact_matches(self) -> bool:
        """Whether `score` asks only if an answer equals its target, so that a wrong one need not be written out."""
        return type(self).score is Task.score

    def measures(self) -> dict[str, Measure]:
        """The direction and the bounds of each `MEASURE` that `score` gives."""
        return {ACCURACY: SUCCESS_RATE}

    def loss_parts(self, problems: Any) -> dict[str, Tensor]:
        """Subsets of the answers whose loss is also reported as `NAME/loss`: a mask [examples, answers] by name."""
        return {}

    def continual_measures(self) -> dict[str, str]:
        """For a trial of several stages, the measure that stands for `task_accuracy`, and any further ones."""
        return {"task_accuracy": ACCURACY} if self.picks_the_likeliest() or ACCURACY in self.measures() else {}

    def features(self, problems: Any) -> dict[str, Tensor]:
        """The labels that probes try to read from an encoder: a class for each example, by name.

        The first label is also the one that is erased from the encoder's state.
        """
        return {}

    def read_line(self, line: str) -> tuple[Any, int] | None:
        """Parses a data file's line into one problem in plain Python and its difficulty.

        Returns None for a heading. Raises ValueError with the cause.
        """
        raise ValueError(f"the task {self.kind} has no file format")

    def read_rows(self, rows: Rows) -> tuple[Any, Tensor] | None:
        """Parses many rows of a data file into their problems and each one's difficulty. Raises BadRow."""
        examples = []
        for row, line in enumerate(rows.lines()):
            try:
                examples.append(self.read_line(line))
            except ValueError as error:
                raise BadRow(row, str(error)) from None
        if not any(examples):
            return None
        problems, levels = zip(*filter(None, examples), strict=True)
        return type(problems[0])(*map(torch.tensor, zip(*problems, strict=True))), torch.tensor(levels)

    def read_file(self, file: DataFile) -> Examples:
        """Reads a whole file. Override it for a format that is no table and not one problem a line. Raises BadInput."""
        reads_columns = bool(self.headings) and type(self).read_rows is not Task.read_rows
        return Examples.of_table(Table.with_headings(file, self.headings, reads_columns), self.read_rows)

    def examples_in(self, file: DataFile) -> Examples:
        """The examples of a file, cached for all tasks that read the file alike."""
        reader = self.plain()
        # A file's conventions do not change how it is read, so they are left out of the cache key.
        ignored = {setting for convention in self.conventions for setting in convention}

        def read() -> Examples:
            examples = reader.read_file(file)
            if not len(examples):
                raise BadInput(f"{file.name} has no examples.")
            return examples

        settings = reader.model_dump_json(exclude=ignored)
        return self.once(("examples", file, self._owner.training_file, settings), read)

    def remarks(self, training: Examples, scored: Examples) -> list[str]:
        """Warnings about scoring on `scored` after training on `training`. Raises BadInput if that must not be done."""
        return []

    def apart_from(self, scored: Examples, other: Examples) -> Examples:
        """For a task without `has_identity`: the `scored` examples without anything that `other` has too."""
        return scored

    def scores_copies(self) -> bool:
        """Whether the overlap that `apart_from` finds is only reported, and is still scored."""
        return False

    def unmeasured(self, scored: Examples) -> dict[str, str]:
        """The measures that `score` does not give on these examples, each with a sentence that says why."""
        return {}

    def agrees_with(self, problems: Any) -> bool:
        """Whether these problems of a file have the targets that the solver gives."""
        targets = self.encode(problems, self.layout(), self.levels()).targets
        rows = zip(*(part.tolist() for part in problems), strict=True)
        solved = torch.tensor([self.solve(type(problems)(*row)) for row in rows])
        return bool((is_solved_as(targets, solved) | (targets == IGNORE)).all())

    def decode(self, problems: Any, tokens: Tensor) -> list[Any]:
        """Each example's answer as a user would write it."""
        return tokens.squeeze(1).tolist()

    def show(self, problems: Any) -> list[Any]:
        """Each problem as it appears in a table of examples: by default a dict of its fields.

        If it is a text, `parse` must accept that text.
        """
        rows = zip(*(field.tolist() for field in problems), strict=True)
        return [dict(zip(problems._fields, values, strict=True)) for values in rows]

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Any, range]:
        """Turns a user's own example into a batch of one problem, and returns that with its difficulty."""
        [parsed] = self._parse_records([record], layout)
        return parsed.problems, parsed.levels

    def parse_many(self, records: Records, layout: Layout) -> list[Parsed]:
        """Turns a user's own examples into batches, each of one shape and difficulty.

        Raises BadRow for the first bad example, with the error that `parse` raises for it as its `__cause__`.
        """

        def parse(some: Records) -> list[Parsed]:
            if type(self).parse is Task.parse:
                return self._parse_records(some, layout)
            return concatenated([self.parse(record, layout) for record in some])

        return naming_the_first_bad_row(parse, records) if records else []

    def _parse_records(self, records: Records, layout: Layout) -> list[Parsed]:
        """Parses one or more examples together. A shipped task defines this in place of `parse`, for speed."""
        raise ValueError(f"the task {self.kind} does not read examples from outside: it has no parse method")

    def continuation(self, record: Mapping[str, Any]) -> Continuation | None:
        """How `predict` goes on from this example, where an answer has no end, as in text. Other tasks return None."""

    def check_fits(self, layout: Layout) -> None:
        """Raises ValueError if a model that was built for `layout` cannot be given these problems."""
        own = self.layout()
        if own.vocabulary_id != layout.vocabulary_id:
            raise ValueError("these problems have other tokens than the model is built for")
        for (name, value), (_, built) in zip((*own.fixed, *own.sizing), (*layout.fixed, *layout.sizing), strict=True):
            if value != built:
                raise ValueError(
                    f"{name} would be {str(value).lower()}, and the model is built for {str(built).lower()}"
                )
        if own.channels != layout.channels:
            raise ValueError(
                f"these problems have {own.channels} channels, and the model is built for {layout.channels}"
            )
        sizes = {
            "vocabulary": (own.vocabulary, layout.vocabulary),
            "length": (own.length - own.repeated_positions, layout.length - layout.repeated_positions),
            "classes": (own.classes, layout.classes),
        }
        for size, (needed, available) in sizes.items():
            if needed > available:
                raise ValueError(f"these problems need a {size} of {needed}, and the model is built for {available}")

    def check_unseen(self, donor: Mapping[str, Any]) -> None:
        """Raises ValueError if a donor with these task settings may have trained on this task's test examples."""

    def slice_name(self, changes: Mapping[str, Any]) -> str:
        """The name of the slice that is scored with this task. `changes` are the settings that the slice changed."""
        return ".".join(f"{name}_{value}".lower() for name, value in changes.items())

    def about(self) -> str:
        """What the model is to do, for the report: the end of a sentence "the task is to ..."."""
        return ""

    def help_given(self) -> list[str]:
        """What the report must say that a model is told or taught, each as the end of a sentence "the model ..."."""
        return []

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect given the others, each with the reason."""
        return {}
