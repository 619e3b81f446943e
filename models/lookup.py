"""The first block's queries, keys and values, looked up in place of computed.

That block's input is a token's embedding plus a position's. Layer norm is linear but for its division by the
deviation, so the two small tables can be projected once, and each token needs only a sum and that division.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from models.block import Block

# Below this many multiply-adds in one projection, the extra calls cost more than they save.
_FEWEST_PRODUCTS = 2**24


def pays(tokens: Tensor, vocabulary: int, width: int) -> bool:
    """`tokens` is [examples, length]."""
    count, rows = tokens.numel(), vocabulary + tokens.shape[1]
    return tokens.is_cpu and count >= 4 * rows and count * width**2 >= _FEWEST_PRODUCTS


def projections(block: Block, tokens: Tensor, by_token: Tensor, by_position: Tensor) -> list[Tensor]:
    """Each is [length, examples, width], for a pre-norm block. `tokens` is [length, examples]."""
    norm, sizes = block.attention_norm, [len(by_token), len(by_position)]
    table = torch.cat([by_token, by_position])
    table = table - table.mean(1, keepdim=True)
    (of_token, of_position), squares = table.split(sizes), table.square().sum(1).split(sizes)
    variance = (squares[0] + squares[1][:, None] + 2 * of_position @ of_token.T) / table.shape[1]
    scale = (variance.clamp(min=0) + norm.eps).rsqrt().gather(1, tokens)[..., None]
    table, found = table * norm.weight, []
    for weight, bias in block.attention.projections():
        of_token, of_position = F.linear(table, weight).split(sizes)
        summed = F.embedding(tokens, of_token).add_(of_position[:, None])
        found.append(torch.addcmul(F.linear(norm.bias, weight, bias), summed, scale))
    return found
