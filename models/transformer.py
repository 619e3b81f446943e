"""The transformer: `stem` untied blocks, then `depth` blocks applied in a loop.

A fixed-depth model is a loop of one unroll, so a tied and an untied model differ in nothing else.
"""

from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs, Sizes
from models.block import Block, layer_norm
from models.config import TransformerConfig


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, sizes: Sizes) -> None:
        super().__init__()
        self.config, self.stride = config, sizes.stride
        self.plain = False
        """Compute every position as defined. The fast path skips what nothing reads, with the same result."""

        def blocks(count: int) -> Any:
            return nn.ModuleList(Block(config) for _ in range(count))

        embedded, post = config.embedding_width or config.width, config.norm == "post"
        self.tokens = nn.Embedding(sizes.vocabulary, embedded)
        self.positions = nn.Embedding(sizes.length, embedded) if sizes.ordered else None
        self.embedding_norm = layer_norm(config, embedded) if post else nn.Identity()
        self.projection = nn.Linear(embedded, config.width) if config.embedding_width else nn.Identity()
        self.stem, self.looped = blocks(config.stem), blocks(config.depth)
        self.unrolls = nn.Embedding(config.most_unrolls(sizes), config.width) if config.unroll_embeddings else None
        if self.unrolls:
            nn.init.zeros_(self.unrolls.weight)
        self.unroll_norm = nn.LayerNorm(config.width) if config.unroll_norm else nn.Identity()
        self.head_norm = nn.Identity() if post else layer_norm(config, config.width)
        self.head = nn.Linear(config.width, sizes.classes)

    def forward(self, inputs: Inputs, unrolls: int, every_unroll: bool = False) -> Tensor:
        """Logits, [unrolls or 1, examples, answers, classes]."""
        x = self._embed(inputs)  # [examples, length, width]
        read = slice(-inputs.answers * self.stride, None, self.stride)
        for block in self.stem:
            x = block(x)
        if self.config.frozen_context:
            context, x = x[:, : read.start], x[:, read]
            memories = [block.remember(context, inputs.answers == 1 and not self.plain) for block in self.looped]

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
                    x = block(x, read)
                else:
                    x = block(x)
            x = self.unroll_norm(x)
            if every_unroll or unroll == unrolls - 1:
                states.append(x if x.shape[1] == inputs.answers else x[:, read])
        return self.head(self.head_norm(torch.stack(states)))

    def _embed(self, inputs: Inputs) -> Tensor:
        x = self.tokens(inputs.tokens)
        if inputs.tokens.dim() == 3:  # several fields at each position
            x = x.sum(2)
        if self.positions:
            x = x + (
                self.positions.weight[: x.shape[1]] if inputs.positions is None else self.positions(inputs.positions)
            )
        return self.projection(self.embedding_norm(x))

    @torch.no_grad()
    def attention_maps(self, inputs: Inputs, unrolls: int) -> list[Tensor]:
        """[examples, heads, queries, keys] for each application of a block, in order."""
        maps: list[Tensor] = []
        hooks = [
            block.attention.register_forward_pre_hook(lambda attention, given: maps.append(attention.weights(*given)))
            for block in [*self.stem, *self.looped]
        ]
        plain, self.plain = self.plain, True
        try:
            self(inputs, unrolls)
        finally:
            self.plain = plain
            for hook in hooks:
                hook.remove()
        return maps
