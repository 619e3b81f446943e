"""The transformer: `stem` untied blocks, then `depth` blocks applied in a loop.

A fixed-depth model is a loop of one unroll, so a tied and an untied model differ in nothing else.
"""

from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs, Sizes
from models.block import Block
from models.layers import KeysAndValues, layer_norm
from models.settings import TransformerSettings


class Transformer(nn.Module):
    def __init__(self, settings: TransformerSettings, sizes: Sizes, most_unrolls: int, cross: bool = False) -> None:
        """With `cross` it is a decoder, and with no outputs an encoder. A seed draws the weights in this order."""
        super().__init__()
        self.settings = settings
        self.stride = sizes.stride
        width = settings.width
        embedding_width = settings.embedding_width or width
        post_norm = settings.norm == "post"

        self.tokens = nn.Embedding(sizes.vocabulary, embedding_width)
        self.positions = nn.Embedding(sizes.length, embedding_width) if sizes.ordered else None
        self.embedding_norm = layer_norm(settings, embedding_width) if post_norm else nn.Identity()
        self.projection = nn.Linear(embedding_width, width) if settings.embedding_width else nn.Identity()

        self.stem: Any = nn.ModuleList(Block(settings, sizes.causal, cross) for _ in range(settings.stem))
        self.looped: Any = nn.ModuleList(Block(settings, sizes.causal, cross) for _ in range(settings.depth))
        self.unrolls = nn.Embedding(most_unrolls, width) if settings.unroll_embeddings else None
        if self.unrolls is not None:  # the table of unroll embeddings
            nn.init.zeros_(self.unrolls.weight)
        self.unroll_norm = nn.LayerNorm(width) if settings.unroll_norm else nn.Identity()

        self.head_norm = nn.Identity() if post_norm else layer_norm(settings, width)
        self.head = nn.Linear(width, sizes.outputs) if sizes.outputs else nn.Identity()

    def forward(
        self, inputs: Inputs, unrolls: int, every_unroll: bool = False, encoder_output: Tensor | None = None
    ) -> Tensor:
        """Logits after the last unroll, or after each: [1 or unrolls, examples, answers, outputs]."""
        # The answers are read at the end of the input: at its last positions, or at every few of them.
        answers = slice(-inputs.answers * self.stride, None, self.stride)
        encoded = self._as_blocks_see(encoder_output)

        x = self.embed(inputs)  # [examples, positions, width]
        for block in self.stem:
            x = block(x, None, encoded.get(block))

        frozen_context = {}
        if self.settings.frozen_context:  # only the answers go round the loop
            before_the_answers = x[:, : answers.start]
            frozen_context = {block: block.as_context(before_the_answers) for block in self.looped}
            x = x[:, answers]
            answers = slice(None)

        loop_input = x
        logits = []
        for unroll in range(unrolls):
            if self.unrolls is not None:  # past the trained range, the last unroll embedding serves again
                x = x + self.unrolls.weight[min(unroll, self.unrolls.num_embeddings - 1)]
            if self.settings.input_injection and unroll > 0:
                x = x + loop_input
            for block in self.looped:
                x = block(x, frozen_context.get(block), encoded.get(block))
            x = self.unroll_norm(x)
            if every_unroll or unroll == unrolls - 1:
                logits.append(self.head(self.head_norm(x[:, answers])))
        return torch.stack(logits)

    def embed(self, inputs: Inputs) -> Tensor:
        x = self.tokens(inputs.tokens)
        if inputs.tokens.dim() == 3:  # a position is the sum of several fields
            x = x.sum(2)
        if self.positions and inputs.positions is not None:
            x = x + self.positions(inputs.positions)
        elif self.positions:
            x = x + self.positions.weight[: inputs.tokens.shape[1]]
        # Under autocast the projection gives bfloat16, and the residual stream must not start in that.
        return self.projection(self.embedding_norm(x)).type_as(x)

    @property
    def blocks(self) -> list[Block]:
        return [*self.stem, *self.looped]

    def _as_blocks_see(self, encoder_output: Tensor | None) -> dict[Block, KeysAndValues]:
        if encoder_output is None:
            return {}
        return {block: block.cross.keys_and_values(encoder_output) for block in self.blocks}
