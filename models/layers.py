"""Attention, and the norm. A sequence is [examples, positions, width] everywhere."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from models.settings import BlockSettings


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # [examples, heads, positions, head width]


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _tensors(*arguments: Any, **_: Any) -> Any:
    """Those of `attend`'s arguments that a tracer may have replaced."""
    return arguments


@wrap_torch_function(_tensors)  # so that a tracer sees one operation, as it does for F.linear
def attend(queries: Tensor, keys: Tensor, values: Tensor, *, heads: int, causal: bool) -> Tensor:
    """softmax(QKᵀ / √d) V for each head."""
    by_head = [split_heads(x, heads) for x in (queries, keys, values)]
    return join_heads(F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], is_causal=causal))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: KeysAndValues | None = None) -> Tensor:
        """x attends to the context, or else to itself."""
        keys, values = self.keys_and_values(x) if context is None else context
        return self.out(attend(self.query(x), keys, values, heads=self.heads, causal=self.causal))

    def keys_and_values(self, x: Tensor) -> KeysAndValues:
        # The key's bias would shift all scores of a query alike, which softmax ignores. Checkpoints still hold it.
        return KeysAndValues(F.linear(x, self.key.weight), self.value(x))

    def weights(self, x: Tensor, context: KeysAndValues | None = None) -> Tensor:
        """The softmax that `forward` never writes out: [examples, heads, queries, keys]."""
        keys, _ = self.keys_and_values(x) if context is None else context
        queries = split_heads(self.query(x), self.heads)
        scores = queries @ split_heads(keys, self.heads).mT / queries.shape[-1] ** 0.5
        if self.causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return scores.softmax(-1)


def layer_norm(settings: BlockSettings, width: int) -> nn.LayerNorm:
    """A post-norm model has BERT's epsilon, so that it can be BERT exactly. Any other has torch's."""
    return nn.LayerNorm(width, eps=1e-12 if settings.norm == "post" else 1e-5)
