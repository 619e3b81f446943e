"""Rotary embeddings and ALiBi, the position schemes inside attention. `positions` is always [1 or examples, length]."""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

_ROTARY_BASE = 10_000


def rotary_angles(positions: Tensor, head_width: int) -> Tensor:
    """The rotation angle of each pair of a head's features at each position: [..., head width / 2]."""
    pairs = torch.arange(head_width // 2, device=positions.device)
    return positions[..., None] * _ROTARY_BASE ** (-2 * pairs / head_width)


@wrap_torch_function(lambda *tensors, **_: tensors)  # so that a tracer sees one operation
def rotate(x: Tensor, positions: Tensor, *, heads: int) -> Tensor:
    """Applies rotary embeddings (Su et al., arXiv 2104.09864) to queries or keys [examples, length, width]."""
    first, second = x.unflatten(-1, (heads, -1, 2)).unbind(-1)  # each [examples, length, heads, pairs]
    angles = rotary_angles(positions, x.shape[-1] // heads)[:, :, None]
    rotated = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.stack(rotated, dim=-1).flatten(2).type_as(x)


def alibi(query_positions: Tensor, key_positions: Tensor, heads: int) -> Tensor:
    """ALiBi's bias on the attention scores (Press et al., arXiv 2108.12409): [1 or examples, heads, queries, keys]."""
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=query_positions.device) / heads)
    distances = (query_positions[:, None, :, None] - key_positions[:, None, None, :]).abs()
    return -slopes[:, None, None] * distances
