"""What a loop hands on from one optimizer step to the next, where examples are trained on in segments."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


@dataclass
class Carry:
    """A forward pass starts from it, and then writes its own last state into the same tensors.

    One that has no `x` yet only learns the shapes from that pass.
    """

    fresh: Tensor  # [examples]: whether each starts anew
    x: Tensor | None = None  # [examples, positions, width]
    memory: Any = None
    """A subclass's further state: tensors with a row for each example, in any nesting."""
    logits: Tensor | None = None  # [examples, answers, outputs]
    """If it is given, a back end writes the last readout into it."""

    def choose(self, if_fresh: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(self.fresh.view(-1, *[1] * (otherwise.dim() - 1)), if_fresh, otherwise)

    def resume(self, x: Tensor, memory: Any) -> tuple[Tensor, Any]:
        """From those of a loop that begins. A memory that begins as None begins as zeros."""
        if self.x is None:
            return x, memory
        if self.memory is not None:
            memory = tree_map(
                self.choose, tree_map(torch.zeros_like, self.memory) if memory is None else memory, self.memory
            )
        return self.choose(x, self.x), memory

    def keep(self, x: Tensor, memory: Any) -> None:
        if self.x is None:
            self.x = torch.zeros_like(x, memory_format=torch.contiguous_format)
            self.memory = None if memory is None else tree_map(self._like, memory)
            return
        self.x.copy_(x.detach())
        if memory is not None:
            tree_map(lambda own, new: own.copy_(new.detach()), self.memory, memory)

    def _like(self, part: Any) -> Tensor:
        if not isinstance(part, Tensor) or part.shape[:1] != self.fresh.shape:
            raise ValueError("With train.segments, a state's memory holds only tensors with a row for each example.")
        return torch.zeros_like(part)

    def __getitem__(self, rows: slice) -> "Carry":
        """These examples' part, in the same memory."""
        parts = tree_map(lambda part: None if part is None else part[rows], vars(self))
        return replace(self, **parts)


def carry_of(inputs: Any) -> Carry | None:
    return getattr(inputs, "carry", None)
