"""The two ways in which attention itself sees positions. `positions` is [1 or examples, length] everywhere."""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

_LONGEST_WAVE = 10_000


def turns(positions: Tensor, head_width: int) -> Tensor:
    """The angle of each pair of a head's features: [..., head width / 2]."""
    pairs = torch.arange(head_width // 2, device=positions.device)
    return positions[..., None] * _LONGEST_WAVE ** (-2 * pairs / head_width)


@wrap_torch_function(lambda *tensors, **_: tensors)  # so that a tracer sees one operation
def rotate(x: Tensor, positions: Tensor, *, heads: int) -> Tensor:
    """Rotary positions (Su et al., arXiv 2104.09864), for queries or keys."""
    first, second = x.unflatten(-1, (heads, -1, 2)).unbind(-1)  # each [examples, length, heads, pairs]
    angles = turns(positions, x.shape[-1] // heads)[:, :, None]
    turned = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.stack(turned, dim=-1).flatten(2).type_as(x)


def alibi(query_positions: Tensor, key_positions: Tensor, heads: int) -> Tensor:
    """What ALiBi adds to the scores (Press et al., arXiv 2108.12409): [1 or examples, heads, queries, keys]."""
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=query_positions.device) / heads)
    distances = (query_positions[:, None, :, None] - key_positions[:, None, None, :]).abs()
    return -slopes[:, None, None] * distances
