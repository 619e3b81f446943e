"""The training loss: the weighted mean of the cross-entropy of every target."""

from typing import NamedTuple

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
