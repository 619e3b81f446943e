"""Attention. Positions come before examples in every tensor, so that splitting it into heads copies nothing."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Up to this many positions, plain products beat the CPU's fused kernel.
_SHORT = 80
# Softmax along a row too short for the CPU's vectors is several times slower than down a column.
_SHORT_ROW = 24


class Memory(NamedTuple):
    """What queries attend to."""

    keys: Tensor  # [examples × heads, positions, head width]
    values: Tensor

    def then(self, later: "Memory") -> "Memory":
        return Memory(torch.cat([self.keys, later.keys], 1), torch.cat([self.values, later.values], 1))


def _future(queries: Tensor, memory: Memory) -> Tensor:
    """[queries, keys]: minus infinity on what comes after each query. The queries are the last positions."""
    asking, keys = queries.shape[1], memory.keys.shape[1]
    return queries.new_full((asking, keys), -torch.inf).triu(1 + keys - asking)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.head_width, self.causal = heads, width // heads, causal
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def remember(self, context: Tensor) -> Memory:
        """From [positions, examples, width]. The key's bias shifts a query's scores alike, so softmax ignores it."""
        rows, groups = context.flatten(0, 1), context.shape[1] * self.heads
        return Memory(self._split(F.linear(rows, self.key.weight), groups), self._split(self.value(rows), groups))

    def forward(self, x: Tensor, memory: Memory | Tensor) -> Tensor:
        """x is [queries × examples, width]. `memory` may be the context itself, which is cheaper for one query."""
        if not isinstance(memory, Memory):
            return self.out(self._folded(x, memory).reshape(x.shape))
        return self._mix(self._queries(x, len(memory.keys)), memory)

    def projections(self) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and the bias that make the queries, the keys and the values."""
        return [self._scaled_query(), (self.key.weight, None), (self.value.weight, self.value.bias)]

    def from_projections(self, projected: list[Tensor]) -> Tensor:
        """Self-attention, given what `projections` make of [positions, examples, width]."""
        queries, keys, values = (self._split(x, x.shape[1] * self.heads) for x in projected)
        return self._mix(queries, Memory(keys, values))

    def weights(self, x: Tensor, memory: Memory) -> Tensor:
        """[examples, heads, queries, keys], which the fused kernel never writes out."""
        return self._weights(self._queries(x, len(memory.keys)), memory).unflatten(0, (-1, self.heads))

    def _mix(self, queries: Tensor, memory: Memory) -> Tensor:
        if queries.is_cpu and memory.keys.shape[1] <= _SHORT:
            mixed = torch.bmm(self._weights(queries, memory), memory.values).transpose(0, 1)
        else:
            mixed = self._fused(queries, memory)
        return self.out(mixed.reshape(-1, self.out.in_features))

    def _scaled_query(self) -> tuple[Tensor, Tensor]:
        scale = self.head_width**-0.5  # on the weights, which are smaller than the activations
        return self.query.weight * scale, self.query.bias * scale

    def _queries(self, x: Tensor, groups: int) -> Tensor:
        return self._split(F.linear(x, *self._scaled_query()), groups)

    def _split(self, x: Tensor, groups: int) -> Tensor:
        return x.view(-1, groups, self.head_width).transpose(0, 1)  # [groups, positions, head width]

    def _weights(self, queries: Tensor, memory: Memory) -> Tensor:
        if queries.shape[1] > 1 and memory.keys.shape[1] <= _SHORT_ROW:
            scores = torch.bmm(memory.keys, queries.mT)
            return (scores.add_(_future(queries, memory).T) if self.causal else scores).softmax(1).mT
        scores = torch.bmm(queries, memory.keys.mT)
        return (scores.add_(_future(queries, memory)) if self.causal else scores).softmax(-1)

    def _fused(self, queries: Tensor, memory: Memory) -> Tensor:
        whole = queries.shape == memory.keys.shape
        mask = _future(queries, memory) if self.causal and not whole else None
        q, k, v = (x.unflatten(0, (-1, self.heads)) for x in (queries, *memory))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal and whole, scale=1.0)
        return mixed.permute(2, 0, 1, 3)

    def _folded(self, x: Tensor, context: Tensor) -> Tensor:
        """Projects the one query instead of every position: q·(Kc) = (Kᵀq)·c, and Σa(Vc) = V(Σac)."""
        heads, width = self.heads, context.shape[-1]
        key, value = self.key.weight.view(heads, -1, width), self.value.weight.view(heads, -1, width)
        context = context.transpose(0, 1)  # [examples, positions, width]
        queries = self._queries(x, heads)  # [heads, examples, head width]
        probes = torch.bmm(queries, key).transpose(0, 1).contiguous()  # [examples, heads, width]
        weights = torch.bmm(probes, context.mT).softmax(-1)  # [examples, heads, positions]
        pooled = torch.bmm(weights, context).transpose(0, 1)  # [heads, examples, width]
        return torch.baddbmm(self.value.bias.view(heads, 1, -1), pooled, value.mT).transpose(0, 1)
