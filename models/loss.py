"""The training loss: the weighted mean of a task's loss over all targets. Nothing here knows what that loss is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

NO_LOSS = -100
"""A target that is left out. It is torch's own mark, and the one that tasks use."""

TaskLoss = Callable[[Tensor, Tensor], Tensor]
"""From outputs [examples, answers, outputs] and targets [examples, answers] to a loss for each answer."""


def losses_of(loss: TaskLoss, outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, and 0 where there is none. `outputs` has one more dimension than `targets`, the last."""
    targets = targets.contiguous()
    counted = targets != NO_LOSS
    flat_outputs = outputs.float().reshape(-1, targets.shape[-1], outputs.shape[-1])
    flat_targets = targets.where(counted, 0).reshape(-1, targets.shape[-1])
    return loss(flat_outputs, flat_targets).reshape(targets.shape).where(counted, 0)


@dataclass(frozen=True)
class Objective:
    """A batch's training loss as a function of the network's outputs. The losses of its parts add up to the whole."""

    loss: TaskLoss
    targets: Tensor  # [readouts, examples, answers, ahead]
    weights: Tensor  # [readouts, examples, answers, ahead]: in the whole batch they sum to 1

    def __call__(self, outputs: Tensor) -> Tensor:
        """`outputs` are [readouts, examples, answers, outputs]."""
        return self.weighted_losses(outputs).sum()

    def weighted_losses(self, outputs: Tensor) -> Tensor:
        """[readouts, examples, answers, ahead]. One set of targets serves any number of readouts."""
        by_target = outputs.unflatten(-1, (self.targets.shape[-1], -1))
        targets = self.targets.expand(by_target.shape[:-1])
        return losses_of(self.loss, by_target.flatten(2, 3), targets.flatten(2, 3)).view(targets.shape) * self.weights

    def part(self, take: Callable[[Tensor], Tensor]) -> Self:
        """`take` picks examples or answers from a tensor of [readouts, examples, answers, ...]."""
        return replace(self, targets=take(self.targets), weights=take(self.weights))

    @property
    def may_end_early(self) -> bool:
        """Whether the outputs of the first unrolls can make the later ones needless."""
        return False

    def is_settled_by(self, readouts: list[Tensor]) -> bool:
        """Whether one more unroll would not bear on the loss."""
        return False

    def needed(self, outputs: Tensor) -> Tensor:
        """The readouts that bear on the loss."""
        return outputs


class Targets(NamedTuple):
    """A step's targets as its batch has them. The CPU kernel reads them in this form."""

    loss: TaskLoss
    is_cross_entropy: bool
    by_readout: Tensor  # [examples, answers, readouts]: for the last unrolls of a run
    weights: Tensor | None = None  # [examples, answers], where they are not 1
    ahead: int = 1
    """How many answers a position predicts: its own, and those after it."""
    wrap: Callable[[Objective], Objective] | None = None
    """Makes another objective of the plain one."""

    def objective(self) -> Objective:
        targets = self.by_readout.permute(2, 0, 1)
        weights = (targets != NO_LOSS) * (1.0 if self.weights is None else self.weights)
        past_the_end = (0, self.ahead - 1)
        targets = F.pad(targets, past_the_end, value=NO_LOSS).unfold(2, self.ahead, 1)
        weights = F.pad(weights, past_the_end).unfold(2, self.ahead, 1)
        plain = Objective(self.loss, targets, weights / weights.sum())
        return self.wrap(plain) if self.wrap else plain


def logits_at_once(device: torch.device) -> int:
    """How many logits are computed together, where a vocabulary is large."""
    return 2**22 if device.type == "cpu" else 2**27


def loss_in_blocks(objective: Objective, head: Callable[[Tensor], Tensor], outputs: int, features: Tensor) -> Tensor:
    """`objective(head(features))`, with never more than a block of the logits in memory.

    `features` are [readouts, examples, answers, width]. The head's parameters get their gradients here and now, and
    the backward pass of the result goes on from the features.
    """

    def as_one_answer_an_example(tensor: Tensor) -> Tensor:
        return tensor.flatten(1, 2).unsqueeze(2)

    rows = as_one_answer_an_example(features)
    by_row = objective.part(as_one_answer_an_example)
    # Each block goes through all of the head's weights, so its logits may take as much memory as those do.
    logits_in_a_block = max(logits_at_once(features.device), outputs * features.shape[-1])
    size = max(1, logits_in_a_block // (outputs * len(features)))
    losses = []
    slopes: list[Any] = []
    for start in range(0, rows.shape[1], size):
        take = examples_in(slice(start, start + size))
        block = take(rows).detach().requires_grad_()
        loss = by_row.part(take)(head(block))
        loss.backward()
        losses.append(loss.detach())
        slopes.append(block.grad)
    with_those_slopes = (rows * torch.cat(slopes, dim=1)).sum()
    return torch.stack(losses).sum() + (with_those_slopes - with_those_slopes.detach())


def examples_in(which: slice) -> Callable[[Tensor], Tensor]:
    """An argument for `Objective.part`."""
    return lambda tensor: tensor[:, which]
