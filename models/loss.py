"""The training loss: the weighted mean of the cross-entropy of every target."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

NO_LOSS = -100
"""A target that is left out. It is torch's own mark, and the one that tasks use."""


class Targets(NamedTuple):
    by_readout: Tensor  # [examples, answers, readouts]: for the last unrolls of a run
    weights: Tensor | None = None  # [examples, answers], where they are not 1
    ahead: int = 1
    """How many answers a position predicts: its own, and those after it."""

    def spelled_out(self) -> tuple[Tensor, Tensor]:
        """The classes and their weights, which sum to 1. Both are [readouts, examples, answers, ahead]."""
        classes = self.by_readout.permute(2, 0, 1)
        weights = (classes != NO_LOSS) * (1.0 if self.weights is None else self.weights)
        past_the_end = (0, self.ahead - 1)
        classes = F.pad(classes, past_the_end, value=NO_LOSS).unfold(2, self.ahead, 1)
        weights = F.pad(weights, past_the_end).unfold(2, self.ahead, 1)
        return classes, weights / weights.sum()


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """The loss of each target. `logits` has one more dimension, the classes."""
    losses = F.cross_entropy(logits.float().flatten(0, -2), classes.flatten(), ignore_index=NO_LOSS, reduction="none")
    return losses.view(classes.shape)


def weighted_loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Of a network's logits, against what `Targets.spelled_out` gives."""
    by_target = logits.unflatten(-1, (classes.shape[-1], -1))
    return (cross_entropy(by_target, classes) * weights).sum()


def logits_at_once(device: torch.device) -> int:
    """How many logits are computed together, where a vocabulary is large."""
    return 2**22 if device.type == "cpu" else 2**27


def loss_in_blocks(head: Callable[[Tensor], Tensor], outputs: int, states: Tensor, aim: Targets) -> Tensor:
    """`weighted_loss` of `head(states)`, with never more than a block of the logits in memory.

    `states` are [readouts, examples, answers, width]. The head's parameters get their gradients here and now, and
    the backward pass of the result goes on from the states.
    """
    rows = states.flatten(0, 2)
    classes, weights = (part.flatten(0, 2) for part in aim.spelled_out())
    size = max(1, logits_at_once(states.device) // outputs)
    losses = []
    slopes: list[Any] = []
    for block, own_classes, own_weights in zip(rows.split(size), classes.split(size), weights.split(size), strict=True):
        block = block.detach().requires_grad_()
        loss = weighted_loss(head(block), own_classes, own_weights)
        loss.backward()
        losses.append(loss.detach())
        slopes.append(block.grad)
    with_those_slopes = (rows * torch.cat(slopes)).sum()
    return torch.stack(losses).sum() + (with_those_slopes - with_those_slopes.detach())
