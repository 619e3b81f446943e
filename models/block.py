"""One transformer block: attention, then attention to an encoder if there is one, then an MLP."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from models.layers import Attention, Editable, KeysAndValues, make_norm, start_at_zero, through_mlp
from models.settings import BlockSettings


class Block(Editable):
    attention_class: type[Attention] = Attention
    branch_scale = 1.0

    def __init__(self, settings: BlockSettings, causal: bool, cross: bool = False) -> None:
        super().__init__()
        width = settings.width
        self.post_norm = settings.norm == "post"
        self.approximate = "tanh" if settings.activation == "gelu_tanh" else "none"

        def sandwich_norm() -> nn.Module:
            return make_norm(settings, width) if settings.norm == "sandwich" else nn.Identity()

        self.attention_norm = make_norm(settings, width)
        self.mlp_norm = make_norm(settings, width)
        self.after_attention = sandwich_norm()
        self.after_mlp = sandwich_norm()
        self.attention = self.attention_class(width, settings.heads, causal, settings.positions)
        self.up = nn.Linear(width, settings.hidden)
        self.gate = nn.Linear(width, settings.hidden) if settings.activation == "swiglu" else None
        self.down = nn.Linear(settings.hidden, width)
        outputs = [self.attention.out, self.down]
        if cross:
            self.cross_norm = make_norm(settings, width)
            self.after_cross = sandwich_norm()
            self.cross = Attention(width, settings.heads)
            outputs.append(self.cross.out)

        if settings.zero_init:  # the block then starts as the identity
            for output in outputs:
                start_at_zero(output)

    def forward(
        self,
        x: Tensor,
        context: KeysAndValues | None = None,
        encoded: KeysAndValues | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Applies the block to x [examples, positions, width].

        With a `context`, x attends to those keys and values instead of itself. `encoded` holds the keys and values of
        an encoder's output, for cross-attention.
        """
        x = self.after_attention(self.residual(x, self.attention_norm, self.attention, context, positions))
        if encoded is not None:
            x = self.after_cross(self.residual(x, self.cross_norm, self.cross, encoded))
        return self.after_mlp(self.residual(x, self.mlp_norm, self.mlp))

    def residual(self, x: Tensor, norm: nn.Module, sublayer: Callable[..., Tensor], *more: Any) -> Tensor:
        """Adds a sublayer's output to x. The norm comes before the sublayer, or after the sum in a post-norm block."""
        branch = sublayer(x if self.post_norm else norm(x), *more)
        x = x + (branch if self.branch_scale == 1 else branch * self.branch_scale)
        return norm(x) if self.post_norm else x

    def mlp(self, x: Tensor) -> Tensor:
        return through_mlp(x, self)

    def as_context(self, x: Tensor, positions: Tensor | None = None) -> KeysAndValues:
        """The keys and values that this block's self-attention would compute from x."""
        return self.attention.keys_and_values(self._attention_input(x), positions)

    def attention_weights(self, x: Tensor, context: KeysAndValues | None, positions: Tensor | None) -> Tensor:
        """The self-attention weights for these inputs: [examples, heads, queries, keys]."""
        return self.attention.weights(self._attention_input(x), context, positions)

    def _attention_input(self, x: Tensor) -> Tensor:
        return x if self.post_norm else self.attention_norm(x)
