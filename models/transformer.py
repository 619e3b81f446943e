"""The transformer: `stem` untied blocks, then `depth` blocks applied in a loop.

A fixed-depth model is a loop of one unroll, so a tied and an untied model differ in nothing else.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from models import lookup
from models.attention import Memory
from models.base import Inputs, Sizes
from models.block import Block, layer_norm
from models.config import TransformerConfig


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig, sizes: Sizes, cross: bool = False) -> None:
        """With `cross` it is a decoder, and with no classes an encoder."""
        super().__init__()
        self.config, self.stride = config, sizes.stride
        self.plain = False
        """Compute every position as defined. The fast path skips what nothing reads, with the same result."""

        def blocks(count: int) -> Any:
            return nn.ModuleList(Block(config, sizes.causal, cross) for _ in range(count))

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
        self.head = nn.Linear(config.width, sizes.outputs) if sizes.outputs else nn.Identity()

    def forward(self, inputs: Inputs, unrolls: int, every_unroll: bool = False) -> Tensor:
        """Logits, [unrolls or 1, examples, answers, outputs]."""
        x, projected = self.embed(inputs.tokens, inputs.positions), self._look_up(inputs, unrolls)
        return self.run(x, inputs.answers, unrolls, every_unroll, projected=projected)

    def _look_up(self, inputs: Inputs, unrolls: int) -> list[Tensor] | None:
        """The first block's projections, where that block sees a plain sum and computes every position."""
        config, tokens = self.config, inputs.tokens
        summed = tokens.dim() == 2 and inputs.positions is None and config.norm == "pre" and not config.embedding_width
        whole = config.stem or (config.depth * unrolls > 1 and not config.frozen_context)
        if self.plain or not (summed and whole and self.positions):
            return None
        if not lookup.pays(tokens, self.tokens.num_embeddings, config.width):
            return None
        by_position = self.positions.weight[: tokens.shape[1]]
        if self.unrolls and not config.stem:
            by_position = by_position + self.unrolls.weight[0]
        return lookup.projections((self.stem or self.looped)[0], tokens.T, self.tokens.weight, by_position)

    def embed(self, tokens: Tensor, positions: Tensor | None = None, start: int = 0) -> Tensor:
        """[length, examples, width]."""
        x = self.tokens(tokens.transpose(0, 1))
        if tokens.dim() == 3:  # several fields at each position
            x = x.sum(2)
        if self.positions:
            own = self.positions.weight[start : start + len(x), None]
            x = x + (own if positions is None else self.positions(positions.T))
        return self.projection(self.embedding_norm(x))

    def run(
        self,
        x: Tensor,
        answers: int,
        unrolls: int,
        every_unroll: bool = False,
        sources: Mapping[Block, Memory] | None = None,
        pasts: Mapping[int, list[Memory]] | None = None,
        projected: list[Tensor] | None = None,
    ) -> Tensor:
        """`sources` is the encoder's output as each block sees it, and `pasts` the cache of each block applied.

        `projected` is the first block's queries, keys and values, if they are known.
        """
        read, applied = slice(-answers * self.stride, None, self.stride), itertools.count()

        def apply(block: Block, x: Tensor, last: bool = False) -> Tensor:
            number = next(applied)
            if projected and number == 0:
                return block.finish(x, block.attention.from_projections(projected))
            only = read if last and not self.plain and len(x) > answers else None
            return block(x, only, sources and sources[block], None if pasts is None else pasts[number])

        for block in self.stem:
            x = apply(block, x)
        if self.config.frozen_context:
            context, x = x[: read.start], x[read]
            memories = [block.remember(context, answers == 1 and not self.plain) for block in self.looped]

        injected, states = x, []
        for unroll in range(unrolls):
            if self.unrolls:  # past the trained range, the last embedding serves again
                x = x + self.unrolls.weight[min(unroll, self.unrolls.num_embeddings - 1)]
            if self.config.input_injection and unroll:
                x = x + injected
            for index, block in enumerate(self.looped):
                if self.config.frozen_context:
                    x = block.consult(x, memories[index])
                else:
                    x = apply(block, x, last=unroll == unrolls - 1 and index == len(self.looped) - 1)
            x = self.unroll_norm(x)
            if every_unroll or unroll == unrolls - 1:
                states.append(x if len(x) == answers else x[read])
        return self.head(self.head_norm(torch.stack(states))).transpose(1, 2)

    def decoding(self, unrolls: int, sources: Mapping[Block, Memory] | None = None) -> Callable[[Tensor], Tensor]:
        """A function from the tokens that it has not seen yet to the logits after the last, [examples, outputs]."""
        pasts: dict[int, list[Memory]] = defaultdict(list)
        seen = 0

        def advance(tokens: Tensor) -> Tensor:
            nonlocal seen
            x, seen = self.embed(tokens, start=seen), seen + tokens.shape[1]
            return self.run(x, 1, unrolls, sources=sources, pasts=pasts)[0, :, 0]

        return advance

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
