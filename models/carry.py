"""The loop state that is carried from one optimizer step to the next, when examples are trained in segments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Choose = Callable[[Tensor, Tensor], Tensor]
"""Merges two tensors by example: fresh examples take the first tensor's rows, and the others take the second's."""


@dataclass(frozen=True)
class Carry:
    """A forward pass starts from these tensors, and then writes its own last state into them."""

    fresh: Tensor  # [examples]: true for an example that starts its first segment
    x: Tensor  # [examples, ...]
    memory: Any = None
    """The state's `memory`: any nesting of tensors that have a row for each example."""
    last_outputs: Tensor | None = None  # [examples, answers, outputs]
    """An optional buffer into which a back end writes the last readout."""

    @classmethod
    def like(cls, state: Any) -> Self:
        """A carry of zeros with the shapes of `state`, in which every example is fresh."""

        def zeros_like(part: Any) -> Tensor:
            if not isinstance(part, Tensor) or part.shape[:1] != state.x.shape[:1]:
                raise ValueError(
                    "With train.segments, a state's memory holds only tensors with a row for each example."
                )
            return torch.zeros_like(part, memory_format=torch.contiguous_format)

        fresh = torch.ones(len(state.x), dtype=torch.bool, device=state.x.device)
        return cls(fresh, zeros_like(state.x), None if state.memory is None else tree_map(zeros_like, state.memory))

    def choose(self, if_fresh: Tensor, otherwise: Tensor) -> Tensor:
        """Takes the rows of fresh examples from `if_fresh`, and all other rows from `otherwise`."""
        return torch.where(self.fresh.view(-1, *[1] * (otherwise.dim() - 1)), if_fresh, otherwise)

    def resume(self, begun: Any) -> Any:
        """The initial state `begun`, with the carried rows put in for the examples that are not fresh.

        If the initial memory is None, fresh examples get a memory of zeros.
        """
        memory = begun.memory
        if self.memory is not None:
            first = tree_map(torch.zeros_like, self.memory) if memory is None else memory
            memory = tree_map(self.choose, first, self.memory)
        return begun._replace(x=self.choose(begun.x, self.x), memory=memory)

    def keep(self, state: Any) -> None:
        """Stores a state for the next segment, detached from the autograd graph."""
        self.x.copy_(state.x.detach())
        if state.memory is not None:
            tree_map(lambda own, new: own.copy_(new.detach()), self.memory, state.memory)

    def with_each(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A carry with `change` applied to each tensor."""
        return replace(self, **tree_map(lambda part: None if part is None else change(part), vars(self)))

    def rows(self, which: slice) -> Self:
        """The carry of these examples. Its tensors are views, so writing to them changes this carry too."""
        return self.with_each(lambda part: part[which])
