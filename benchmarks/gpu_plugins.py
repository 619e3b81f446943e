"""A user's network with what has to be handled with care in a CUDA graph, for `gpu_check.py`."""

from typing import Any, Literal

import torch
from torch import Tensor

from study.plugin import Transformer, TransformerConfig


class Keeping(Transformer):
    """It keeps a tensor from step to step for its extra loss, and has a buffer with infinities."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register_buffer("mask", torch.full([2, 2], -torch.inf).triu(1))

    def update(self, old: Tensor, new: Tensor, unroll: int) -> Tensor:
        self.change = (new - old).square().mean()
        return new

    def extra_loss(self) -> Tensor:
        return 1e-3 * self.change


class KeepingConfig(TransformerConfig):
    kind: Literal["keeping"] = "keeping"
    network_class = Keeping
