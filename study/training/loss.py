"""The training loss and its gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from study.training.device import autocast
from tasks.base import IGNORE, Batch

# On a CPU a batch is worked in pieces of about this many tokens, whose activations stay in the cache.
_TOKENS_IN_CACHE = 6000


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, and 0 where it is IGNORE. `logits` has one more dimension, the classes."""
    losses = F.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(targets.shape)


def loss_and_gradients(
    model: nn.Module, parameters: Iterable[Tensor], batch: Batch, unrolls: int, dense: bool, rows: int
) -> tuple[Tensor, list[Tensor]]:
    """The mean loss over the batch's targets and its gradients, computed `rows` examples at a time."""
    inputs = list(parameters)
    targets = batch.targets_by_step(unrolls if dense else 1).permute(2, 0, 1)  # [readouts, examples, answers]
    count = (targets != IGNORE).sum()
    losses: list[Tensor] = []
    gradients: list[Tensor] = []
    for start in range(0, len(batch.tokens), rows):
        piece = batch.rows(start, start + rows)
        with autocast(batch.tokens.device):
            logits = model(piece, unrolls, dense)
        loss = cross_entropy(logits, targets[:, start : start + rows]).sum() / count
        found = torch.autograd.grad(loss, inputs, materialize_grads=True)
        losses.append(loss.detach())
        if gradients:
            torch._foreach_add_(gradients, list(found))
        else:  # the fused optimizer reads memory in order, whatever the strides say
            gradients = [gradient.contiguous() for gradient in found]
    return torch.stack(losses).sum(), gradients


def rows_at_once(examples: int, tokens_each: int, device: torch.device) -> int:
    if device.type != "cpu":
        return examples
    pieces = max(1, round(examples * tokens_each / _TOKENS_IN_CACHE))
    return -(-examples // pieces)
