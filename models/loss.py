"""The training loss: the weighted mean of a task's loss over all targets. Nothing here knows what that loss is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

NO_LOSS = -100
"""The target id that has no loss. It is torch's default `ignore_index`, and tasks use it too."""

TaskLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps outputs [examples, answers, outputs] and targets [examples, answers] to a loss for each answer."""


def losses_of(loss: TaskLoss, outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, with 0 for NO_LOSS. `outputs` has the shape of `targets` plus a last dimension."""
    targets = targets.contiguous()
    counted = targets != NO_LOSS
    flat_outputs = outputs.float().reshape(-1, targets.shape[-1], outputs.shape[-1])
    flat_targets = targets.where(counted, 0).reshape(-1, targets.shape[-1])
    return loss(flat_outputs, flat_targets).reshape(targets.shape).where(counted, 0)


@dataclass(frozen=True)
class Objective:
    """A batch's training loss as a function of the network's outputs. The losses of its slices sum to the whole."""

    loss: TaskLoss
    targets: Tensor  # [readouts, examples, answers, ahead]
    weights: Tensor  # [readouts, examples, answers, ahead]: in the whole batch they sum to 1

    def __call__(self, outputs: Tensor) -> Tensor:
        """The scalar loss of outputs [readouts, examples, answers, outputs]."""
        return self.weighted_losses(outputs).sum()

    def weighted_losses(self, outputs: Tensor) -> Tensor:
        """Each target's loss times its weight: [readouts, examples, answers, ahead].

        A single set of targets is broadcast over any number of readouts.
        """
        by_target = outputs.unflatten(-1, (self.targets.shape[-1], -1))  # [readouts, examples, answers, ahead, classes]
        targets = self.targets.expand(by_target.shape[:-1])
        losses = losses_of(self.loss, by_target.flatten(2, 3), targets.flatten(2, 3))
        return losses.view(targets.shape) * self.weights

    def part(self, take: Callable[[Tensor], Tensor]) -> Self:
        """The objective of a slice of the batch. `take` slices a tensor [readouts, examples, answers, ...]."""
        return replace(self, targets=take(self.targets), weights=take(self.weights))

    @property
    def may_end_early(self) -> bool:
        """Whether the outputs of the first unrolls can make the later unrolls unnecessary."""
        return False

    def is_settled_by(self, readouts: list[Tensor]) -> bool:
        """Whether these readouts determine the loss, so that one more unroll would not change it."""
        return False

    def needed(self, outputs: Tensor) -> Tensor:
        """The leading readouts of `outputs` that the loss depends on."""
        return outputs


class Targets(NamedTuple):
    """A step's targets, laid out as in its batch. The CPU kernel reads them in this form."""

    loss: TaskLoss
    is_cross_entropy: bool
    by_readout: Tensor  # [examples, answers, readouts]: for the last unrolls of a run
    weights: Tensor | None = None  # [examples, answers], or None if all are 1
    ahead: int = 1
    """How many answers a position predicts: its own, and those after it."""
    wrap: Callable[[Objective], Objective] | None = None
    """Turns the plain objective into another one, such as a halting loss."""

    def objective(self) -> Objective:
        targets = self.by_readout.permute(2, 0, 1)  # [readouts, examples, answers]
        # Each answer gets a window of `ahead` targets. Those past the last answer have no loss.
        past_the_end = (0, self.ahead - 1)
        targets = F.pad(targets, past_the_end, value=NO_LOSS).unfold(2, self.ahead, 1)
        weights = targets != NO_LOSS
        if self.weights is not None:
            weights = weights * F.pad(self.weights, past_the_end).unfold(1, self.ahead, 1)
        plain = Objective(self.loss, targets, weights / weights.sum())
        return self.wrap(plain) if self.wrap else plain


def logits_at_once(device: torch.device) -> int:
    """The most logits to compute at once. A batch with more has its loss computed in blocks."""
    return 2**22 if device.type == "cpu" else 2**27


def loss_in_blocks(objective: Objective, head: Callable[[Tensor], Tensor], outputs: int, features: Tensor) -> Tensor:
    """Computes `objective(head(features))`, with only one block of the logits in memory at a time.

    `features` are [readouts, examples, answers, width]. This call already accumulates the gradients of the head's
    parameters. A backward pass on the result continues from the features.
    """

    def one_answer_per_row(tensor: Tensor) -> Tensor:
        return tensor.flatten(1, 2).unsqueeze(2)

    rows = one_answer_per_row(features)  # [readouts, examples × answers, 1, width]
    by_row = objective.part(one_answer_per_row)
    # Each block reads all of the head's weights, so its logits may take as much memory as those weights do.
    logits_in_a_block = max(logits_at_once(features.device), outputs * features.shape[-1])
    size = max(1, logits_in_a_block // (outputs * len(features)))
    losses = []
    feature_gradients: list[Any] = []
    for start in range(0, rows.shape[1], size):
        take = examples_in(slice(start, start + size))
        block = take(rows).detach().requires_grad_()
        loss = by_row.part(take)(head(block))
        loss.backward()
        losses.append(loss.detach())
        feature_gradients.append(block.grad)
    # The term `surrogate - surrogate.detach()` is 0, and gives the features the gradients that were found above.
    surrogate = (rows * torch.cat(feature_gradients, dim=1)).sum()
    return torch.stack(losses).sum() + (surrogate - surrogate.detach())


def examples_in(which: slice) -> Callable[[Tensor], Tensor]:
    """A function that selects these examples, to be passed to `Objective.part`."""
    return lambda tensor: tensor[:, which]
