"""One transformer block: attention, then an MLP."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.config import TransformerConfig


class Memory(NamedTuple):
    """What queries attend to."""

    keys: Tensor  # [examples, heads, positions, head width]
    values: Tensor


def _weights(queries: Tensor, memory: Memory) -> Tensor:
    return ((queries * queries.shape[-1] ** -0.5) @ memory.keys.mT).softmax(-1)


def attend(queries: Tensor, memory: Memory) -> Tensor:
    """Fused attention, but for the tiny heads on which plain products beat the CPU's kernel."""
    positions, width = memory.keys.shape[2:]
    if queries.device.type == "cpu" and positions <= 48 and width <= 16:
        return _weights(queries, memory) @ memory.values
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

    def weights(self, x: Tensor, memory: Memory) -> Tensor:
        """[examples, heads, queries, keys], which the fused kernel never writes out."""
        return _weights(self._split(self.query(x)), memory)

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
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.post_norm = config.norm == "post"
        self.attention_norm, self.mlp_norm = layer_norm(config, config.width), layer_norm(config, config.width)
        self.attention = Attention(config.width, config.heads)
        self.up, self.down = nn.Linear(config.width, config.hidden), nn.Linear(config.hidden, config.width)
        self.approximate = "tanh" if config.activation == "gelu_tanh" else "none"
        if config.zero_init:
            for parameter in (*self.attention.out.parameters(), *self.down.parameters()):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, read: slice | None = None) -> Tensor:
        """Self-attention over x [examples, length, width]. With `read`, computes only those positions."""
        normed = self._input(x)
        if read is None:
            return self._update(x, normed, self.attention.remember(normed))
        x = x[:, read]
        return self._update(x, normed[:, read], normed if x.shape[1] == 1 else self.attention.remember(normed))

    def remember(self, context: Tensor, fold: bool) -> Memory | Tensor:
        normed = self._input(context)
        return normed if fold else self.attention.remember(normed)

    def consult(self, x: Tensor, memory: Memory | Tensor) -> Tensor:
        """Updates x from a context that stays as it is."""
        return self._update(x, self._input(x), memory)

    def _input(self, x: Tensor) -> Tensor:
        return x if self.post_norm else self.attention_norm(x)

    def _update(self, x: Tensor, normed: Tensor, memory: Memory | Tensor) -> Tensor:
        x = x + self.attention(normed, memory)
        if self.post_norm:
            x = self.attention_norm(x)
            return self.mlp_norm(x + self._mlp(x))
        return x + self._mlp(self.mlp_norm(x))

    def _mlp(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate=self.approximate))


def layer_norm(config: TransformerConfig, width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12 if config.norm == "post" else 1e-5)  # BERT's, and torch's
