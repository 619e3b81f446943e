"""One transformer block: attention, then attention to an encoder if there is one, then an MLP."""

from torch import Tensor, nn
from torch.nn import functional as F

from models.attention import Attention, Memory
from models.config import BlockSettings


class Block(nn.Module):
    def __init__(self, config: BlockSettings, causal: bool, cross: bool) -> None:
        super().__init__()
        width, self.post_norm = config.width, config.norm == "post"
        self.attention_norm, self.mlp_norm = layer_norm(config, width), layer_norm(config, width)
        self.attention = Attention(width, config.heads, causal)
        self.up, self.down = nn.Linear(width, config.hidden), nn.Linear(config.hidden, width)
        self.approximate = "tanh" if config.activation == "gelu_tanh" else "none"
        outputs = [self.attention.out, self.down]
        if cross:
            self.cross_norm, self.cross = layer_norm(config, width), Attention(width, config.heads)
            outputs.append(self.cross.out)
        for parameter in nn.ModuleList(outputs).parameters() if config.zero_init else ():
            nn.init.zeros_(parameter)

    def forward(
        self, x: Tensor, read: slice | None = None, source: Memory | None = None, past: list[Memory] | None = None
    ) -> Tensor:
        """Self-attention over x [length, examples, width]. With `read`, it computes only those positions.

        `source` is the encoder's output. `past` holds the earlier positions while decoding, and gains those of x.
        """
        context = normed = self._before(self.attention_norm, x)
        if read is not None:
            x, normed = x[read], normed[read]
        if read is not None and len(x) == 1 and past is None:
            return self._update(x, normed, context, source)
        memory = self.attention.remember(context)
        if past is not None:
            past[:] = [memory := past[0].then(memory) if past else memory]
        return self._update(x, normed, memory, source)

    def remember(self, context: Tensor, fold: bool) -> Memory | Tensor:
        normed = self._before(self.attention_norm, context)
        return normed if fold else self.attention.remember(normed)

    def consult(self, x: Tensor, memory: Memory | Tensor) -> Tensor:
        """Updates x from a context that stays as it is."""
        return self._update(x, self._before(self.attention_norm, x), memory, None)

    def _update(self, x: Tensor, normed: Tensor, memory: Memory | Tensor, source: Memory | None) -> Tensor:
        return self.finish(x, self.attention(normed.flatten(0, 1), memory), source)

    def finish(self, x: Tensor, attended: Tensor, source: Memory | None = None) -> Tensor:
        """All that follows self-attention, given its output."""
        shape, x = x.shape, x.flatten(0, 1)  # as a matrix, it spares each product four reshapes
        x = self._after(self.attention_norm, x, attended)
        if source is not None:
            x = self._after(self.cross_norm, x, self.cross(self._before(self.cross_norm, x), source))
        hidden = F.gelu(self.up(self._before(self.mlp_norm, x)), approximate=self.approximate)
        return self._after(self.mlp_norm, x, self.down(hidden)).view(shape)

    def _before(self, norm: nn.Module, x: Tensor) -> Tensor:
        return x if self.post_norm else norm(x)

    def _after(self, norm: nn.Module, x: Tensor, update: Tensor) -> Tensor:
        x = update.add_(x) if update.dtype == x.dtype else x + update  # in place, unless that would lose precision
        return norm(x) if self.post_norm else x


def layer_norm(config: BlockSettings, width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12 if config.norm == "post" else 1e-5)  # BERT's, and torch's
