"""One transformer block: attention, then an MLP."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Memory(NamedTuple):
    """What queries attend to."""

    keys: Tensor  # [examples, heads, positions, head width]
    values: Tensor


def attend(queries: Tensor, memory: Memory) -> Tensor:
    """Fused attention, but for the tiny heads on which plain products beat the CPU's kernel."""
    positions, width = memory.keys.shape[2:]
    if queries.device.type == "cpu" and positions <= 48 and width <= 16:
        return ((queries * width**-0.5) @ memory.keys.mT).softmax(-1) @ memory.values
    return F.scaled_dot_product_attention(queries, memory.keys, memory.values)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def remember(self, context: Tensor) -> Memory:
        return Memory(self._split(self.key(context)), self._split(self.value(context)))

    def forward(self, x: Tensor, memory: Memory | Tensor) -> Tensor:
        """`memory` may be the context itself, which is cheaper for a single query."""
        queries = self._split(self.query(x))
        mixed = attend(queries, memory) if isinstance(memory, Memory) else self._folded(queries, memory)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _folded(self, queries: Tensor, context: Tensor) -> Tensor:
        """Projects the one query instead of every position: q·(Kc) = (Kᵀq)·c, and Σa(Vc) = V(Σac).

        The key's bias shifts all of a query's scores alike, so softmax does not see it.
        """
        heads, width = self.heads, context.shape[-1]
        key, value = self.key.weight.view(heads, -1, width), self.value.weight.view(heads, -1, width)
        queries = queries[:, :, 0].transpose(0, 1) * queries.shape[-1] ** -0.5  # [heads, examples, head width]
        probes = torch.bmm(queries, key).transpose(0, 1).contiguous()  # [examples, heads, width]
        weights = torch.bmm(probes, context.transpose(1, 2)).softmax(-1)  # [examples, heads, positions]
        pooled = torch.bmm(weights, context).transpose(0, 1)  # [heads, examples, width]
        mixed = torch.baddbmm(self.value.bias.view(heads, 1, -1), pooled, value.transpose(1, 2))
        return mixed.transpose(0, 1)[:, :, None]

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, zero_init: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        if zero_init:
            for parameter in (*self.attention.out.parameters(), *self.down.parameters()):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, last: int | None = None) -> Tensor:
        """Self-attention over x [examples, length, width]. With `last`, computes that many last positions."""
        normed = self.attention_norm(x)
        if last is None:
            return self._update(x, normed, self.attention.remember(normed))
        memory = normed if last == 1 else self.attention.remember(normed)
        return self._update(x[:, -last:], normed[:, -last:], memory)

    def remember(self, context: Tensor, fold: bool) -> Memory | Tensor:
        normed = self.attention_norm(context)
        return normed if fold else self.attention.remember(normed)

    def consult(self, x: Tensor, memory: Memory | Tensor) -> Tensor:
        """Updates x from a context that stays as it is."""
        return self._update(x, self.attention_norm(x), memory)

    def _update(self, x: Tensor, normed: Tensor, memory: Memory | Tensor) -> Tensor:
        x = x + self.attention(normed, memory)
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))
