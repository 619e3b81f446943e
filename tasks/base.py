"""What the trainer needs from a problem."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor
from torch.utils._pytree import tree_map

from tasks.draws import Draws
from tasks.measures import ACCURACY, SUCCESS_RATE, Measure
from tasks.reading.rows import BadRow, Rows
from tasks.splits import fingerprints, split_by

IGNORE = -100
"""The target of a position that has no loss, or the token of a field that a position leaves empty."""


@dataclass(frozen=True)
class Layout:
    """The sizes that a model is built for."""

    vocabulary: int
    length: int
    classes: int
    answers: int = 1
    """How many positions are read: every `stride`th of the last `answers * stride`."""
    hardest: int = 1
    """The greatest difficulty in training."""
    stride: int = 1
    ordered: bool = True
    """Whether positions mean something. A model gets no position embeddings if they do not."""
    causal: bool = False
    """Whether the answer is written from left to right, so that no position may see a later one."""
    feeds_back: bool = False
    """Whether each answer is the next position's token (its first field): the true one only in training."""
    ahead: int = 1
    """How many answers a position is trained to predict: its own, and those after it."""
    fixed: tuple[tuple[str, Any], ...] = ()
    """Settings, with their values, that every stage and slice must share."""
    sizing: tuple[tuple[str, Any], ...] = ()
    """Settings that move the input's parts to other positions. They can change only if positions are not learned."""
    repeated_positions: int = 0
    """How many tokens take the position of an earlier one, through `Batch.positions`."""
    count_digits: int = 0
    """Further outputs, which a halting loop is taught to set to the binary digits of the steps that are left."""

    @property
    def outputs(self) -> int:
        return self.classes * self.ahead + self.count_digits

    def stretched_for(self, other: "Layout") -> "Layout":
        """This one as a model without learned positions sees it, when it is given inputs of the other."""
        return replace(self, length=other.length, sizing=other.sizing, repeated_positions=other.repeated_positions)


@dataclass(frozen=True)
class Batch:
    """Problems as a model sees them."""

    tokens: Tensor  # [examples, length], or [examples, length, fields] where a position is several tokens at once
    targets: Tensor  # [examples, answers]
    trace: Tensor | None = None  # [examples, answers, steps]: the targets after 1, 2, ... steps of work
    positions: Tensor | None = None  # [examples, length], where they are not 0, 1, 2, ...
    weights: Tensor | None = None  # [examples, answers]: of each target in the training loss, where they are not 1
    difficulty: Tensor | None = None  # [examples]: the steps of work that each needs, where the task has several levels

    @property
    def answers(self) -> int:
        return self.targets.shape[1]

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Batches of one length as one."""
        if len(batches) == 1:
            return batches[0]
        steps = max((batch.trace.shape[2] for batch in batches if batch.trace is not None), default=0)
        if steps:
            batches = [replace(batch, trace=batch.targets_by_step(steps)) for batch in batches]
        if any(batch.weights is not None for batch in batches):
            batches = [batch._with_weights() for batch in batches]
        joined = {}
        for name in batches[0]._parts():
            joined[name] = torch.cat([getattr(batch, name) for batch in batches])
        return Batch(**joined)

    def targets_by_step(self, steps: int, finished: bool = True) -> Tensor:
        """[examples, answers, steps]: the trace, then the answer once the work is done.

        If the work must be `finished`, the last step has the answer however long the trace is.
        """
        final = self.targets[:, :, None]  # [examples, answers, 1]
        trace = final[:, :, :0] if self.trace is None else self.trace
        early = trace[:, :, : steps - finished]
        return torch.cat([early, final.expand(-1, -1, steps - early.shape[2])], dim=2)

    def to(self, device: torch.device) -> "Batch":
        return replace(self, **{name: part.to(device) for name, part in self._parts().items()})

    def rows(self, which: slice | Tensor) -> "Batch":
        return replace(self, **{name: part[which] for name, part in self._parts().items()})

    def _with_weights(self) -> "Batch":
        if self.weights is not None:
            return self
        return replace(self, weights=torch.ones_like(self.targets, dtype=torch.get_default_dtype()))

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if part is not None}


def first_field(tokens: Tensor) -> Tensor:
    """[examples, length], as a view of a batch's tokens. It is the field that an answer is fed back into."""
    return tokens if tokens.dim() == 2 else tokens[:, :, 0]


def rows_of(problems: Any, which: int | slice | Tensor) -> Any:
    """Some of a task's problems."""
    return tree_map(lambda field: field[which], problems)


class Answers(NamedTuple):
    """What a model or a shortcut says to a batch."""

    tokens: Tensor  # [examples, answers]
    forced: Tensor | None = None  # the same given the true answers before each, where answers are fed back


class Task(BaseModel):
    """A problem's settings, with its generator, exact solver, shortcuts and measures.

    `problems` is the task's own named tuple of tensors, with one example a row. `levels` is the range of
    difficulties in a batch: the steps of work that an example needs, such as its hops.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str

    presentation: ClassVar[frozenset[str]] = frozenset()
    """Settings that change how a problem is shown, and not which problems are asked."""
    headings: ClassVar[tuple[str, ...]] = ()
    """Those that a CSV file of its examples can have, as `a,b,c`. Under one, `read_line` gets just those columns."""

    conventions: ClassVar[tuple[Mapping[str, Any], ...]] = ()
    """Other settings that a file's targets may follow. Where a space leaves them out, its files decide."""

    def __hash__(self) -> int:
        """Pydantic's own fails on a setting that is a list."""
        values = (getattr(self, name) for name in type(self).model_fields)
        return hash(tuple(value for value in values if isinstance(value, str | int | float)))

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """The task with other settings, validated."""
        return self.model_validate({**self.model_dump(), **settings}) if settings else self

    def plain(self) -> Self:
        """The task with its default presentation."""
        fields = type(self).model_fields
        shown = [name for name in self.presentation if not fields[name].is_required()]
        return self.model_copy(update={name: fields[name].get_default(call_default_factory=True) for name in shown})

    @abstractmethod
    def layout(self) -> Layout: ...

    def levels(self) -> range:
        return range(1, 2)

    def level_name(self, level: int) -> str:
        """The name of the slice that the examples of one difficulty make."""
        return f"level_{level}"

    @abstractmethod
    def draw(self, draws: Draws, levels: range) -> Any:
        """Problems, made by tensor operations on `draws.device`, without reading a tensor's value."""

    @abstractmethod
    def encode(self, problems: Any, layout: Layout, levels: range) -> Batch:
        """The problems as input for a model that was built for `layout`."""

    def identity(self, problems: Any, layout: Layout) -> Tensor:
        """A row of whole numbers for each problem, equal just where two are the same. Trailing zeros are ignored.

        By default they are what a model is shown. Give your own if one problem can be shown in several ways.
        """
        return self.encode(problems, layout, self.levels()).tokens - IGNORE

    def split_of(self, problems: Any, layout: Layout) -> Tensor:
        """[examples]: 0 for each problem that belongs to training, 1 to validation and 2 to the test."""
        return split_by(fingerprints(self.identity(problems, layout)))

    def trained_on(self, level: int, trained: Layout) -> bool:
        """Whether the protocol scores problems of this difficulty that the model has been trained on."""
        return False

    def disturb(self, batch: Batch, draws: Draws) -> Batch:
        """A training batch with noise that no evaluation has. `draws` are new at every step."""
        return batch

    @abstractmethod
    def solve(self, problem: Any) -> list[int]:
        """The targets of one problem, whose fields are plain Python, found without the generator's help."""

    @abstractmethod
    def shortcuts(self, problems: Any, levels: range, trained: Layout) -> dict[str, Answers]:
        """The answers of solvers that do not do the task, by name."""

    def score(self, problems: Any, targets: Tensor, answers: Answers, levels: range) -> dict[str, Tensor]:
        """A value per example for each `MEASURE` or `SLICE/MEASURE`; NaN leaves an example out.

        It is called on a model's answers and on each shortcut's, for examples that are all of one difficulty.
        """
        right = (answers.tokens == targets) | (targets == IGNORE)
        return {ACCURACY: right.all(dim=1).float()}

    def measures(self) -> dict[str, Measure]:
        """The direction and the bounds of each `MEASURE` that `score` gives."""
        return {ACCURACY: SUCCESS_RATE}

    def loss_parts(self, problems: Any) -> dict[str, Tensor]:
        """Answers whose loss is also given by itself, as `NAME/loss`: a mask [examples, answers] for each name."""
        return {}

    def continual_measures(self) -> dict[str, str]:
        """The measures that stand for `task_accuracy`, and any others, in a trial of several stages."""
        return {"task_accuracy": ACCURACY}

    def features(self, problems: Any) -> dict[str, Tensor]:
        """What probes try to read from an encoder: a class for each example, by name. The first is also erased."""
        return {}

    def read_line(self, line: str) -> tuple[Any, int] | None:
        """A data file's line as one problem in plain Python, with its difficulty, or None for a heading.

        Raises ValueError with the cause.
        """
        raise ValueError(f"the task {self.kind} has no file format")

    def read_rows(self, rows: Rows) -> tuple[Any, Tensor] | None:
        """The same for many at once: their problems, and each one's difficulty. Raises BadRow with the cause."""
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

    def agrees_with(self, problems: Any) -> bool:
        """Whether these problems of a file have the targets that the solver gives."""
        targets = self.encode(problems, self.layout(), self.levels()).targets
        rows = zip(*(field.tolist() for field in problems), strict=True)
        solved = torch.tensor([self.solve(type(problems)(*row)) for row in rows])
        return bool(((targets == solved) | (targets == IGNORE)).all())

    def decode(self, problems: Any, tokens: Tensor) -> list[Any]:
        """Each example's answer as a user would write it."""
        return tokens.squeeze(1).tolist()

    def parse(self, record: Mapping[str, Any], layout: Layout) -> tuple[Any, range]:
        """A user's own example as a batch of one problem, with its difficulty."""
        raise ValueError(f"the task {self.kind} does not read examples from outside: it has no parse method")

    def check_fits(self, layout: Layout) -> None:
        """Raises ValueError if a model that was built for `layout` cannot be given these problems."""
        own = self.layout()
        for (name, value), (_, built) in zip((*own.fixed, *own.sizing), (*layout.fixed, *layout.sizing), strict=True):
            if value != built:
                raise ValueError(
                    f"{name} would be {str(value).lower()}, and the model is built for {str(built).lower()}"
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
        """The name of the slice that this task is, given the settings that make it one."""
        return ".".join(f"{name}_{value}".lower() for name, value in changes.items())

    def help_given(self) -> list[str]:
        """What the report must say that a model is told or taught, each as the end of a sentence "the model ..."."""
        return []

    def idle_settings(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return {}
