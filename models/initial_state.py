"""A loop's initial state, for a loop that does not start from its input."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

_NOISE_VECTORS = 4093  # a prime, so that every token affects the hash


class InitialState(nn.Module):
    """An initial state of zeros, or of normal noise that is truncated at three standard deviations.

    The noise comes from a table that is drawn from the seed, and a hash of the example picks each position's row. So an
    example has the same noise in any batch and on any device.
    """

    table: Tensor
    multipliers: Tensor

    def __init__(self, width: int, noisy: bool, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        table = nn.init.trunc_normal_(torch.empty(_NOISE_VECTORS, width), a=-3, b=3) if noisy else torch.zeros(1, width)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("multipliers", torch.randint(1, _NOISE_VECTORS, (_NOISE_VECTORS,)), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The initial state for these tokens: [examples, positions, width]."""
        return F.embedding(self.hashed_rows(tokens), self.table)

    @wrap_torch_function(lambda self, tokens: (tokens,))  # so that a tracer sees one operation
    def hashed_rows(self, tokens: Tensor) -> Tensor:
        """Each position's row of the table: [examples, positions]."""
        fields = tokens.reshape(*tokens.shape[:2], -1)  # [examples, positions, fields]
        places = torch.arange(fields[0].numel(), device=tokens.device).view_as(fields[0])
        multipliers = self.multipliers[places % _NOISE_VECTORS]  # [positions, fields]
        terms = (fields * multipliers).sum(2)  # [examples, positions]
        # A causal model's noise must not leak later tokens.
        hashed = terms.cumsum(1) if self.causal else terms.sum(1, keepdim=True)
        position_offsets = multipliers[:, 0].cumsum(0)  # [positions]
        return (hashed + position_offsets) % len(self.table)
