"""The training loss and its gradients."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from study.training.device import autocast
from tasks.base import IGNORE, Batch

# On a CPU a batch is worked in pieces whose activations stay in the cache. A piece has about the larger number of
# tokens, or down to the smaller if it still has the FLOPs to pay for its calls.
_MOST_TOKENS, _FEWEST_TOKENS, _FEWEST_FLOPS = 6000, 1900, 5e9


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of each target, and 0 where it is IGNORE. `logits` has one more dimension, the classes."""
    losses = F.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return losses.view(targets.shape)


def _targets_and_weights(batch: Batch, readouts: int, ahead: int) -> tuple[Tensor, Tensor]:
    """Both [readouts, examples, answers, ahead]. The weights sum to 1."""
    targets = batch.targets_by_step(readouts).permute(2, 0, 1)
    weights = (targets != IGNORE) * (1.0 if batch.weights is None else batch.weights)
    weights, targets = (
        F.pad(x, (0, ahead - 1), value=v).unfold(2, ahead, 1) for x, v in ((weights, 0), (targets, IGNORE))
    )
    return targets, weights / weights.sum()


def loss_and_gradients(
    model: Callable[..., Tensor],
    parameters: Iterable[Tensor],
    batch: Batch,
    unrolls: int,
    dense: bool,
    rows: int,
    ahead: int = 1,
) -> tuple[Tensor, list[Tensor]]:
    """The mean loss over the batch's targets and its gradients, computed `rows` examples at a time."""
    inputs = list(parameters)
    targets, weights = _targets_and_weights(batch, unrolls if dense else 1, ahead)
    losses: list[Tensor] = []
    gradients: list[Tensor] = []
    for piece in (slice(start, start + rows) for start in range(0, len(batch.tokens), rows)):
        with autocast(batch.tokens.device):
            logits = model(batch.rows(piece), unrolls, dense).unflatten(-1, (ahead, -1))
        loss = (cross_entropy(logits, targets[:, piece]) * weights[:, piece]).sum()
        found = torch.autograd.grad(loss, inputs, materialize_grads=True)
        losses.append(loss.detach())
        if gradients:
            torch._foreach_add_(gradients, list(found))
        else:  # the fused optimizer reads memory in order, whatever the strides say
            gradients = [gradient.contiguous() for gradient in found]
    return torch.stack(losses).sum(), gradients


def rows_at_once(examples: int, tokens_each: int, device: torch.device, flops: int = 0) -> int:
    if device.type != "cpu":
        return examples
    tokens = examples * tokens_each
    pieces = round(max(1, tokens / _MOST_TOKENS, min(tokens / _FEWEST_TOKENS, flops / _FEWEST_FLOPS)))
    return -(-examples // pieces)
