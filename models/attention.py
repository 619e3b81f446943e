"""Attention. Positions come first in every tensor, so that splitting it into heads copies nothing."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Up to this many positions, plain products beat the CPU's fused kernel.
_SHORT = 80


class Memory(NamedTuple):
    """What queries attend to."""

    keys: Tensor  # [positions, examples, width]
    values: Tensor


def _future(queries: Tensor, memory: Memory) -> Tensor:
    """[queries, keys]: minus infinity on what comes after each query. The queries are the last positions."""
    return queries.new_full((len(queries), len(memory.keys)), -torch.inf).triu(1 + len(memory.keys) - len(queries))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.head_width, self.causal = heads, width // heads, causal
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def remember(self, context: Tensor) -> Memory:
        """The key's bias shifts all of a query's scores alike, so softmax does not see it."""
        return Memory(F.linear(context, self.key.weight), self.value(context))

    def forward(self, x: Tensor, memory: Memory | Tensor) -> Tensor:
        """x is [queries, examples, width]. `memory` may be the context itself, which is cheaper for one query."""
        queries = self._queries(x)
        if not isinstance(memory, Memory):
            mixed = self._folded(queries, memory)
        elif x.device.type == "cpu" and len(memory.keys) <= _SHORT:
            mixed = torch.bmm(self._weights(queries, memory), self._split(memory.values)).transpose(0, 1)
        else:
            mixed = self._fused(queries, memory)
        return self.out(mixed.reshape(x.shape))

    def weights(self, x: Tensor, memory: Memory) -> Tensor:
        """[examples, heads, queries, keys], which the fused kernel never writes out."""
        return self._weights(self._queries(x), memory).unflatten(0, (-1, self.heads))

    def _queries(self, x: Tensor) -> Tensor:
        scale = self.head_width**-0.5  # on the weights, which are smaller than the activations
        return F.linear(x, self.query.weight * scale, self.query.bias * scale)

    def _split(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self.head_width).transpose(0, 1)  # [examples × heads, positions, head width]

    def _weights(self, queries: Tensor, memory: Memory) -> Tensor:
        scores = torch.bmm(self._split(queries), self._split(memory.keys).mT)
        return (scores + _future(queries, memory) if self.causal else scores).softmax(-1)

    def _fused(self, queries: Tensor, memory: Memory) -> Tensor:
        whole = len(queries) == len(memory.keys)
        mask = _future(queries, memory) if self.causal and not whole else None
        q, k, v = (self._split(x).unflatten(0, (-1, self.heads)) for x in (queries, *memory))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal and whole, scale=1.0)
        return mixed.permute(2, 0, 1, 3)

    def _folded(self, queries: Tensor, context: Tensor) -> Tensor:
        """Projects the one query instead of every position: q·(Kc) = (Kᵀq)·c, and Σa(Vc) = V(Σac)."""
        heads, width = self.heads, context.shape[-1]
        key, value = self.key.weight.view(heads, -1, width), self.value.weight.view(heads, -1, width)
        context = context.transpose(0, 1)  # [examples, positions, width]
        queries = queries.view(-1, heads, self.head_width).transpose(0, 1)  # [heads, examples, head width]
        probes = torch.bmm(queries, key).transpose(0, 1).contiguous()  # [examples, heads, width]
        weights = torch.bmm(probes, context.mT).softmax(-1)  # [examples, heads, positions]
        pooled = torch.bmm(weights, context).transpose(0, 1)  # [heads, examples, width]
        return torch.baddbmm(self.value.bias.view(heads, 1, -1), pooled, value.mT).transpose(0, 1)
