"""The layers of a transformer. A sequence is [examples, positions, width] everywhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from models.positions import alibi, rotate
from models.settings import BlockSettings

NO_TOKEN = -100
"""The token id of a field that a position leaves empty. Tasks use the same value."""


class KeysAndValues(NamedTuple):
    keys: Tensor
    values: Tensor
    positions: Tensor | None = None


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # [examples, heads, positions, head width]


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _traceable_arguments(*arguments: Any, **_: Any) -> Any:
    """The arguments in which `wrap_torch_function` looks for a tracer's stand-ins: all positional ones."""
    return arguments


@wrap_torch_function(_traceable_arguments)  # so that a tracer sees one operation, as it does for F.linear
def embed_fields(tokens: Tensor, embedding: Callable[[Tensor], Tensor]) -> Tensor:
    """Sums the embeddings of each position's fields. `tokens` are [examples, positions, fields]."""
    present = tokens != NO_TOKEN
    return (embedding(tokens * present) * present[..., None]).sum(2)


@wrap_torch_function(_traceable_arguments)
def add_rows(x: Tensor, embedding: nn.Module, first: int, step: int) -> Tensor:
    """Adds the embedding of `first + step × position` at each position."""
    count = x.shape[1] if step else 1
    return x + embedding(torch.arange(first, first + count, device=x.device))


@wrap_torch_function(_traceable_arguments)
def add_rows_at(x: Tensor, embedding: nn.Module, rows: Tensor) -> Tensor:
    """Adds the embedding of `rows[position]` at each position."""
    return x + embedding(rows)


@wrap_torch_function(_traceable_arguments)
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    heads: int,
    causal: bool,
    alibi_positions: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Computes softmax(QKᵀ / √d) V for each head. `alibi_positions` holds the queries' and the keys' positions."""
    by_head = [split_heads(x, heads) for x in (queries, keys, values)]
    if alibi_positions is None:
        return join_heads(F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], is_causal=causal))
    bias = _causal_masked(alibi(*alibi_positions, heads), causal).type_as(queries)
    return join_heads(F.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], bias))


def _causal_masked(scores: Tensor, causal: bool) -> Tensor:
    return scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores


class Editable(nn.Module):
    """A module in which a layer may take the place of a method, as in `block.mlp = nn.Linear(...)`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and callable(getattr(type(self), name, None)):
            # Torch stores submodules outside the instance's dict, where the class's method would shadow them.
            vars(self)[name] = value


class KeyProjection(nn.Linear):
    """A linear layer that does not apply its bias, which exists only because checkpoints hold it.

    A bias on the keys would shift all scores of a query equally, which softmax ignores.
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight)


class Attention(Editable):
    def __init__(self, width: int, heads: int, causal: bool = False, positions: str = "none") -> None:
        """With `positions` of rotary or alibi, each call needs its input's positions: [1 or examples, length]."""
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.scheme = positions
        self.query = nn.Linear(width, width)
        self.key: nn.Module = KeyProjection(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: KeysAndValues | None = None, positions: Any = None) -> Tensor:
        """Lets x [examples, positions, width] attend to `context`, or to itself if there is none."""
        seen = self.keys_and_values(x, positions) if context is None else context
        if not self._can_be_fused():
            return self.out(join_heads(self.weights(x, seen, positions) @ split_heads(seen.values, self.heads)))
        queries = self._rotated(self.query(x), positions)
        alibi_positions: Any = (positions, seen.positions) if self.scheme == "alibi" else None
        return self.out(
            attend(
                queries, seen.keys, seen.values, heads=self.heads, causal=self.causal, alibi_positions=alibi_positions
            )
        )

    def keys_and_values(self, x: Tensor, positions: Tensor | None = None) -> KeysAndValues:
        keys = self._rotated(self.key(x), positions)
        return KeysAndValues(keys, self.value(x), positions)

    def scores(self, x: Tensor, context: KeysAndValues | None = None, positions: Any = None) -> Tensor:
        """The attention scores before the softmax, with -inf for masked keys: [examples, heads, queries, keys]."""
        seen: Any = self.keys_and_values(x, positions) if context is None else context
        queries = split_heads(self._rotated(self.query(x), positions), self.heads)
        scores = queries @ split_heads(seen.keys, self.heads).mT / queries.shape[-1] ** 0.5
        if self.scheme == "alibi":
            scores = scores + alibi(positions, seen.positions, self.heads)
        return _causal_masked(scores, self.causal)

    def weights(self, x: Tensor, context: KeysAndValues | None = None, positions: Any = None) -> Tensor:
        """The attention weights: [examples, heads, queries, keys]."""
        return self.mix(self.scores(x, context, positions))

    def mix(self, scores: Tensor) -> Tensor:
        """Turns attention scores into weights. A subclass may override this method or `scores`."""
        return scores.softmax(-1)

    def _can_be_fused(self) -> bool:
        """Whether the fused `attend` is equivalent: this is no subclass, and no method that it fuses was replaced."""
        for name, method in _FUSED_METHODS.items():
            if name in self.__dict__ or getattr(Attention, name) is not method:
                return False
        return type(self) is Attention

    def _rotated(self, x: Tensor, positions: Any) -> Tensor:
        return rotate(x, positions, heads=self.heads) if self.scheme == "rotary" else x


_FUSED_METHODS = {"scores": Attention.scores, "weights": Attention.weights, "mix": Attention.mix}


class PositionMLP(nn.Module):
    """An MLP across positions, shared by all features. It has the interface of `Attention`, which it replaces."""

    def __init__(self, length: int, hidden: int, activation: str) -> None:
        super().__init__()
        self.approximate = "tanh" if activation == "gelu_tanh" else "none"
        self.up = nn.Linear(length, hidden)
        self.gate = nn.Linear(length, hidden) if activation == "swiglu" else None
        self.down = nn.Linear(hidden, length)

    def forward(self, x: Tensor, context: None = None, positions: Any = None) -> Tensor:
        return through_mlp(x.mT, self).mT

    def weights(self, x: Tensor, context: None = None, positions: Any = None) -> Tensor:
        """Empty attention weights [examples, 0, positions, positions], since an MLP has no heads."""
        return x.new_zeros(len(x), 0, x.shape[1], x.shape[1])


def through_mlp(x: Tensor, layers: Any) -> Tensor:
    """Applies the MLP that the module `layers` holds as `up`, `down` and an optional SwiGLU `gate`."""
    if layers.gate is not None:
        return layers.down(F.silu(layers.gate(x)) * layers.up(x))
    return layers.down(F.gelu(layers.up(x), approximate=layers.approximate))


def start_at_zero(layer: nn.Linear) -> None:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)


def make_norm(settings: BlockSettings, width: int, eps: float | None = None) -> nn.Module:
    """A layer norm or an RMS norm, as the settings say.

    The default epsilon is BERT's in a post-norm model, so that the model can match BERT exactly, and 1e-5 otherwise.
    """
    eps = eps or (1e-12 if settings.norm == "post" else 1e-5)
    return nn.RMSNorm(width, eps) if settings.normalizer == "rms" else nn.LayerNorm(width, eps)
