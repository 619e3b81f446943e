"""The transformer: `stem` untied blocks, then `depth` blocks applied in a loop.

A fixed-depth model is a loop of one unroll, so a tied and an untied model differ in nothing else.
"""

from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs, Sizes
from models.block import Block
from models.config import TransformerConfig


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, sizes: Sizes) -> None:
        super().__init__()
        self.config, self.answers = config, sizes.answers
        self.plain = False
        """Compute every position as defined. The fast path skips what nothing reads, with the same result."""

        def blocks(count: int) -> Any:
            shape = (config.width, config.hidden, config.heads, config.zero_init)
            return nn.ModuleList(Block(*shape) for _ in range(count))

        self.tokens = nn.Embedding(sizes.vocabulary, config.width)
        self.positions = nn.Embedding(sizes.length, config.width)
        self.stem, self.looped = blocks(config.stem), blocks(config.depth)
        self.unrolls = nn.Embedding(config.most_unrolls(sizes), config.width) if config.unroll_embeddings else None
        if self.unrolls:
            nn.init.zeros_(self.unrolls.weight)
        self.unroll_norm = nn.LayerNorm(config.width) if config.unroll_norm else nn.Identity()
        self.head_norm, self.head = nn.LayerNorm(config.width), nn.Linear(config.width, sizes.classes)

    def forward(self, inputs: Inputs, unrolls: int, every_unroll: bool = False) -> Tensor:
        """Logits, [unrolls or 1, examples, answers, classes]."""
        x = self._embed(inputs)  # [examples, length, width]
        for block in self.stem:
            x = block(x)
        if self.config.frozen_context:
            context, x = x[:, : -self.answers], x[:, -self.answers :]
            memories = [block.remember(context, self.answers == 1 and not self.plain) for block in self.looped]

        injected, states = x, []
        for unroll in range(unrolls):
            if self.unrolls:  # past the trained range, the last embedding serves again
                x = x + self.unrolls.weight[min(unroll, self.unrolls.num_embeddings - 1)]
            if self.config.input_injection and unroll:
                x = x + injected
            for index, block in enumerate(self.looped):
                if self.config.frozen_context:
                    x = block.consult(x, memories[index])
                elif not self.plain and unroll == unrolls - 1 and block is self.looped[-1]:
                    x = block(x, self.answers)
                else:
                    x = block(x)
            x = self.unroll_norm(x)
            if every_unroll or unroll == unrolls - 1:
                states.append(x[:, -self.answers :])
        return self.head(self.head_norm(torch.stack(states)))

    def _embed(self, inputs: Inputs) -> Tensor:
        if inputs.positions is None:
            return self.tokens(inputs.tokens) + self.positions.weight[: inputs.tokens.shape[1]]
        return self.tokens(inputs.tokens) + self.positions(inputs.positions)
