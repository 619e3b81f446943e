"""Problems as a model sees them, and the sizes that it is built for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

IGNORE = -100
"""The target of a position that has no loss, also among real targets. In tokens, it marks an empty field."""


@dataclass(frozen=True)
class Layout:
    """The sizes that a model is built for."""

    vocabulary: int
    length: int
    classes: int
    """How many outputs the task's `loss` and `decide` get for each answer."""
    answers: int = 1
    """How many positions are read: every `stride`th of the last `answers * stride` positions."""
    hardest: int = 1
    """The greatest difficulty in training."""
    stride: int = 1
    ordered: bool = True
    """Whether positions mean something. A model gets no position embeddings if they do not."""
    causal: bool = False
    """Whether the answer is written from left to right, so that no position may see a later one."""
    feeds_back: bool = False
    """Whether each answer becomes the next position's token (its first field). Training feeds the true answer."""
    ahead: int = 1
    """How many answers a position is trained to predict: its own, and those after it."""
    fixed: tuple[tuple[str, Any], ...] = ()
    """Settings, with their values, that every stage and slice must share."""
    sizing: tuple[tuple[str, Any], ...] = ()
    """Settings that move the input's parts to other positions. They can change only if positions are not learned."""
    repeated_positions: int = 0
    """How many tokens take the position of an earlier one, through `Batch.positions`."""
    count_digits: int = 0
    """How many extra outputs a halting loop is taught to set to the binary digits of the steps that are left."""
    grid: tuple[tuple[int, ...], ...] = ()
    """For each coordinate, such as the row, its value from 0 at every position."""
    vocabulary_id: str = ""
    """Identifies what the tokens mean, where that depends on files. Different meanings give different ids."""
    channels: int = 0
    """How many real numbers each position has in `Batch.values`, beside its token."""
    gates: int = 0
    """How many extra outputs belong to the loop and not to the task. A task leaves this at 0."""

    @property
    def outputs(self) -> int:
        """How many numbers the model puts out for each answer."""
        return self.classes * self.ahead + self.count_digits + self.gates

    def positions_after_the_last_target(self, batch: "Batch") -> Tensor:
        """How many positions of each example are only padding, [examples].

        A model that is not causal needs all its positions, so the count is then 0.
        """
        unread = ((batch.targets != IGNORE).flip(1).cumsum(1) == 0).sum(1)
        return unread * self.stride * self.causal

    def stretched_for(self, other: "Layout") -> "Layout":
        """This layout with the length of `other`, as a model without learned positions can take such inputs."""
        return replace(self, length=other.length, sizing=other.sizing, repeated_positions=other.repeated_positions)


@dataclass(frozen=True)
class Batch:
    """Problems as a model sees them."""

    tokens: Tensor  # [examples, length], or [examples, length, fields] where a position is several tokens at once
    targets: Tensor  # [examples, answers]: classes, or real numbers for a task with its own loss
    trace: Tensor | None = None  # [examples, answers, steps]: the targets after 1, 2, ... steps of work
    positions: Tensor | None = None  # [examples, length], where they are not 0, 1, 2, ...
    weights: Tensor | None = None  # [examples, answers]: each target's weight in the training loss, if not all are 1
    difficulty: Tensor | None = None  # [examples]: the steps of work that each needs, where the task has several levels
    values: Tensor | None = None  # [examples, length, channels]: real inputs

    @property
    def answers(self) -> int:
        return self.targets.shape[1]

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Concatenates batches of the same length."""
        if len(batches) == 1:
            return batches[0]
        steps = max((batch.trace.shape[2] for batch in batches if batch.trace is not None), default=0)
        if steps:
            batches = [replace(batch, trace=batch.targets_by_step(steps)) for batch in batches]
        if any(batch.weights is not None for batch in batches):
            batches = [batch.with_weights() for batch in batches]
        joined = {}
        for name in batches[0].parts():
            joined[name] = torch.cat([getattr(batch, name) for batch in batches])
        return Batch(**joined)

    def targets_by_step(self, steps: int, finished: bool = True) -> Tensor:
        """The targets after each step of work, [examples, answers, steps]: the trace, and then the answer.

        If the work must be `finished`, the last step has the answer however long the trace is.
        """
        final = self.targets[:, :, None]  # [examples, answers, 1]
        trace = final[:, :, :0] if self.trace is None else self.trace
        early = trace[:, :, : steps - finished]
        return torch.cat([early, final.expand(-1, -1, steps - early.shape[2])], dim=2)

    def to(self, device: torch.device) -> "Batch":
        return replace(self, **{name: part.to(device) for name, part in self.parts().items()})

    def rows(self, which: slice | Tensor) -> Self:
        return replace(self, **{name: part[which] for name, part in self.parts().items()})

    def with_weights(self) -> "Batch":
        """The batch with explicit loss weights, which are 1 where it had none."""
        if self.weights is not None:
            return self
        return replace(self, weights=torch.ones_like(self.targets, dtype=torch.get_default_dtype()))

    def parts(self) -> dict[str, Any]:
        """The fields that are not None, by name."""
        return {name: part for name, part in vars(self).items() if part is not None}


def first_field(tokens: Tensor) -> Tensor:
    """A view of each position's first token, [examples, length]. Answers are fed back into this field."""
    return tokens if tokens.dim() == 2 else tokens[:, :, 0]


def rows_of(problems: Any, which: int | slice | Tensor) -> Any:
    """Indexes every tensor of a task's problems by example."""
    return tree_map(lambda part: part[which], problems)
