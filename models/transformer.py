"""The transformer: `stem` untied blocks, `depth` blocks applied in a loop, and `coda` untied blocks.

A fixed-depth model is a loop of one unroll, so a tied and an untied model differ in nothing else.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.base import Inputs, Sizes
from models.block import Block
from models.initial_state import InitialState
from models.layers import Editable, KeysAndValues, add_rows, embed_fields, make_norm
from models.loop import Run
from models.settings import TransformerSettings


class Blocks(Sequence[Block]):
    """The blocks of several lists, in a row. One that is assigned here takes its place in its list."""

    def __init__(self, *lists: nn.ModuleList) -> None:
        self._places = [(blocks, place) for blocks in lists for place in range(len(blocks))]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        return [blocks[place] for blocks, place in self._places][index]

    def __setitem__(self, index: int, block: nn.Module) -> None:
        blocks, place = self._places[index]
        blocks[place] = block


class Transformer(Editable):
    def __init__(
        self,
        settings: TransformerSettings,
        sizes: Sizes,
        most_unrolls: int,
        cross: bool = False,
        gate_bias: float | None = None,
        block: type[Block] = Block,
    ) -> None:
        """With `cross` it is a decoder, and with no outputs an encoder. A seed draws the weights in this order.

        With a `gate_bias`, the head has one more output, the last: the logit of halting.
        """
        super().__init__()
        if not sizes.ordered:
            settings = settings.model_copy(update={"positions": "none"})
        self.settings = settings
        self.stride = sizes.stride
        self.most_unrolls = most_unrolls
        width = settings.width
        embedding_width = settings.embedding_width or width
        post_norm = settings.norm == "post"

        def blocks(count: int) -> Any:
            return nn.ModuleList(block(settings, sizes.causal, cross) for _ in range(count))

        self.tokens = nn.Embedding(sizes.vocabulary, embedding_width)
        self.positions = nn.Embedding(sizes.length, embedding_width) if settings.positions == "learned" else None
        self.embedding_norm = make_norm(settings, embedding_width) if post_norm else nn.Identity()
        self.projection = nn.Linear(embedding_width, width) if settings.embedding_width else nn.Identity()
        self.stem = blocks(settings.stem)

        self.looped = blocks(settings.depth)
        self.unrolls = nn.Embedding(most_unrolls, width) if settings.unroll_embeddings else None
        if self.unrolls is not None:  # the table of unroll embeddings
            nn.init.zeros_(self.unrolls.weight)
        self.unroll_norm = make_norm(settings, width, eps=1e-5) if settings.unroll_norm else nn.Identity()
        self.injection = nn.Linear(2 * width, width) if settings.input_injection == "concat" else None
        self.initial_state = None
        if settings.initial_state != "input":
            self.initial_state = InitialState(width, settings.initial_state == "random", sizes.causal)

        self.coda = blocks(settings.coda)
        self.head_norm = nn.Identity() if post_norm else make_norm(settings, width)
        self.head = nn.Linear(width, sizes.outputs + (gate_bias is not None)) if sizes.outputs else nn.Identity()
        if gate_bias is not None:
            nn.init.constant_(self.head.get_parameter("bias")[-1], gate_bias)

    def forward(
        self,
        inputs: Inputs,
        unrolls: int | Run,
        every_unroll: bool = False,
        encoder_output: Tensor | None = None,
        enough: Callable[[list[Tensor]], bool] = lambda logits: False,
    ) -> Tensor:
        """Logits [readouts, examples, answers, outputs]. The loop ends early once those so far are `enough`."""
        run = Run.of(unrolls, every_unroll)
        # The answers are read at the end of the input: at its last positions, or at every few of them.
        answers = slice(-inputs.answers * self.stride, None, self.stride)
        positions = self.positions_of(inputs)
        encoded = self._as_blocks_see(encoder_output)
        frozen_context: dict[Block, KeysAndValues] = {}

        def through(blocks: Iterable[Block], x: Tensor) -> Tensor:
            for block in blocks:
                x = block(x, frozen_context.get(block), encoded.get(block), positions)
            return x

        loop_input = through(self.stem, self.embed(inputs))  # [examples, positions, width]
        x = loop_input if self.initial_state is None else self.initial_state(inputs.tokens)

        if self.settings.frozen_context:  # only the answers go round the loop
            before = slice(answers.start)
            for block in [*self.looped, *self.coda]:
                frozen_context[block] = block.as_context(loop_input[:, before], positions[:, before])
            x = x[:, answers]
            loop_input = loop_input[:, answers]
            positions = positions[:, answers]
            answers = slice(None)

        logits: list[Tensor] = []
        for unroll in range(run.unrolls):
            with torch.set_grad_enabled(torch.is_grad_enabled() and unroll >= run.untrained):
                x = self.unroll_norm(through(self.looped, self.start_unroll(x, loop_input, unroll)))
            if unroll >= run.unrolls - run.readouts:
                logits.append(self.head(self.head_norm(through(self.coda, x)[:, answers])))
                if enough(logits):
                    break
        return torch.stack(logits)

    def embed(self, inputs: Inputs) -> Tensor:
        several_fields = inputs.tokens.dim() == 3
        x = embed_fields(inputs.tokens, self.tokens) if several_fields else self.tokens(inputs.tokens)
        if self.positions is not None and inputs.positions is not None:
            x = x + self.positions(inputs.positions)
        elif self.positions is not None:
            x = add_rows(x, self.positions, first=0, step=1)
        # Under autocast the projection gives bfloat16, and the residual stream must not start in that.
        return self.projection(self.embedding_norm(x)).type_as(x)

    def positions_of(self, inputs: Inputs) -> Tensor:
        """[1 or examples, positions]."""
        if inputs.positions is not None:
            return inputs.positions
        return torch.arange(inputs.tokens.shape[1], device=next(self.parameters()).device)[None]

    def start_unroll(self, x: Tensor, loop_input: Tensor, unroll: int) -> Tensor:
        """The state as the first looped block gets it."""
        if self.unrolls is not None:  # past the trained range, the last unroll embedding serves again
            x = add_rows(x, self.unrolls, first=min(unroll, self.most_unrolls - 1), step=0)
        if self.injection is not None:
            return self.injection(torch.cat([x, loop_input], dim=-1)).type_as(x)
        holds_the_input = unroll == 0 and self.initial_state is None
        return x + loop_input if self.settings.input_injection and not holds_the_input else x

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.stem, self.looped, self.coda)

    def _as_blocks_see(self, encoder_output: Tensor | None) -> dict[Block, KeysAndValues]:
        if encoder_output is None:
            return {}
        return {block: block.cross.keys_and_values(encoder_output) for block in self.blocks}
