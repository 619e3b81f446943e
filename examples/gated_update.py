"""Our transformer with another update: a gate says how much of each unroll's result the state takes on."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from study.plugin import Transformer, TransformerConfig


class GatedLoop(Transformer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.gate = nn.Linear(2 * self.settings.width, self.settings.width)

    def update(self, old: Tensor, new: Tensor, unroll: int) -> Tensor:  # [examples, positions, width]
        return old + self.gate(torch.cat([old, new], dim=-1)).sigmoid() * (new - old)


class GatedTransformer(TransformerConfig):
    kind: Literal["gated"] = "gated"
    network_class = GatedLoop
