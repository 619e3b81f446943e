"""The transformer: `stem` untied blocks, `depth` blocks applied in a loop, and `coda` untied blocks.

It is a `Looped`, so `looped.py` runs it. A fixed-depth model is a loop of one unroll.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.base import Inputs, Sizes
from models.block import Block
from models.carry import Choose
from models.initial_state import InitialState
from models.layers import (
    Editable,
    KeysAndValues,
    PositionMLP,
    add_rows,
    add_rows_at,
    embed_fields,
    make_norm,
    start_at_zero,
)
from models.looped import Looped, SplitReadout, is_as_defined
from models.settings import TransformerSettings


class Blocks(Sequence[Block]):
    """A view of several module lists as one sequence. Assigning to an item replaces the block in its own list."""

    def __init__(self, *lists: nn.ModuleList) -> None:
        self._places = [(blocks, place) for blocks in lists for place in range(len(blocks))]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        return [blocks[place] for blocks, place in self._places][index]

    def __setitem__(self, index: int, block: nn.Module) -> None:
        blocks, place = self._places[index]
        blocks[place] = block


class Application(NamedTuple):
    """One call of a block, with its arguments."""

    block: Block
    x: Tensor
    context: KeysAndValues | None
    positions: Tensor


class ExternalKeys(NamedTuple):
    """The keys and values that a block attends to besides its own input: a frozen context's and an encoder's."""

    context: KeysAndValues | None
    encoded: KeysAndValues | None


def _all_are_fresh(if_fresh: Tensor, otherwise: Tensor) -> Tensor:
    return if_fresh


class TransformerState(NamedTuple):
    """The state of the transformer's loop between two unrolls. `_replace` gives a changed copy."""

    x: Tensor  # [examples, positions, width]: the residual stream
    input: Tensor  # [examples, positions, width]: the stem's output, which input injection adds
    positions: Tensor  # [1 or examples, positions]
    answers: slice
    """The positions that are read."""
    frozen_context: tuple[Tensor, Tensor] | None = None
    """The stem's output before the answers, and its position ids, if the setting `frozen_context` is on."""
    encoder_output: Tensor | None = None
    external_keys: Mapping[Block, ExternalKeys] = {}
    """The external keys and values of the blocks that run more than once, cached by `begin`."""
    applied: tuple[Application, ...] = ()
    """The block calls that produced this state from the previous one."""
    memory: Any = None
    """Anything that a subclass wants to carry from one unroll to the next."""
    choose: Choose = _all_are_fresh
    """Separates fresh examples, whose `x` at unroll 0 is the loop's input, from those of an earlier segment."""


class Transformer(Looped, Editable):
    def __init__(
        self,
        settings: TransformerSettings,
        sizes: Sizes,
        most_unrolls: int,
        cross: bool = False,
        gate_bias: float | None = None,
        block: type[Block] = Block,
    ) -> None:
        """Builds the layers. Their order decides which weights a seed draws, so it must not change.

        With `cross` the transformer is a decoder, and with `sizes.outputs` of 0 it is an encoder. `gate_bias` is the
        initial bias of the head's last output, which is the halting gate.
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
            made = [block(settings, sizes.causal, cross) for _ in range(count)]
            if settings.mixer == "mlp":
                for each in made:
                    each.attention = _position_mlp(settings, sizes.length)
            return nn.ModuleList(made)

        self.tokens = nn.Embedding(sizes.vocabulary, embedding_width)
        self.values = nn.Linear(sizes.channels, embedding_width) if sizes.channels else None
        if self.values is not None:
            # A linear layer's default weights are much smaller than an embedding's, so the tokens would drown them out.
            nn.init.normal_(self.values.weight)
        rows = position_rows(settings, sizes)
        self.positions = nn.Embedding(rows, embedding_width) if rows else None
        if settings.positions == "grid":
            self.register_buffer("grid_rows", _grid_rows(sizes), persistent=False)
        self.embedding_norm = make_norm(settings, embedding_width) if post_norm else nn.Identity()
        self.projection = nn.Linear(embedding_width, width) if settings.embedding_width else nn.Identity()
        self.stem = blocks(settings.stem)

        self.looped = blocks(settings.depth * (1 if settings.tied else most_unrolls))
        self.unrolls = nn.Embedding(most_unrolls, width) if settings.unroll_embeddings else None
        if self.unrolls is not None:  # the table of unroll embeddings
            nn.init.zeros_(self.unrolls.weight)
        self.unroll_norm = make_norm(settings, width, eps=1e-5) if settings.unroll_norm else nn.Identity()
        self.injection = nn.Linear(2 * width, width) if settings.input_injection == "concat" else None
        self.update_gate = nn.Linear(2 * width, width) if settings.update == "gate" else None
        if self.update_gate is not None:
            nn.init.zeros_(self.update_gate.weight)
            nn.init.constant_(self.update_gate.bias, settings.update_bias)
        if settings.update == "scaled":
            for each in self.looped:
                each.branch_scale = 1 / most_unrolls
        self.initial_state = None
        if settings.initial_state != "input":
            self.initial_state = InitialState(width, settings.initial_state == "random", sizes.causal)

        self.coda = blocks(settings.coda)
        self.head_norm = nn.Identity() if post_norm else make_norm(settings, width)
        self.head = nn.Linear(width, sizes.outputs) if sizes.outputs else nn.Identity()
        if gate_bias is not None:
            nn.init.constant_(self.head.get_parameter("bias")[-1], gate_bias)
        if settings.tie_embeddings:
            self._tie_embeddings()

    @torch.no_grad()
    def _tie_embeddings(self) -> None:
        """Makes the head share the weights of the token embeddings.

        The rows are scaled to a norm of about 1, so that the logits have a usual size. The position embeddings are
        scaled equally, or they would drown out the tokens.
        """
        for table in filter(None, (self.tokens, self.positions)):
            table.weight /= self.settings.width**0.5
        self.head.weight = self.tokens.weight

    def begin(self, inputs: Inputs, encoder_output: Tensor | None = None) -> TransformerState:
        """Applies the embeddings and the stem, and returns the state before the first unroll."""
        # The answers are read at the end of the input: at its last positions, or at every few of them.
        answers = slice(-inputs.answers * self.stride, None, self.stride)
        x = self.embed(inputs)
        embedded = TransformerState(x, x, self.positions_of(inputs), answers, encoder_output=encoder_output)
        state = self.through(self.stem, embedded)
        state = state._replace(input=state.x)
        if self.initial_state is not None:
            state = state._replace(x=self.initial_state(inputs.tokens))
        if self.settings.frozen_context:
            state = _with_a_frozen_context(state)
        reused_blocks = [*(self.looped if self.settings.tied else ()), *self.coda]
        return state._replace(external_keys={block: _external_keys(block, state) for block in reused_blocks})

    def step(self, state: TransformerState, unroll: int) -> TransformerState:
        """Applies one unroll. Unrolls count from 0."""
        before = state._replace(x=self.start_unroll(state, unroll))
        after = self.through(self.blocks_of(unroll), before)
        x = self.update(state.x, self.gated(state.x, after.x), unroll)
        return after._replace(x=self.unroll_norm(x))

    def gated(self, old: Tensor, new: Tensor) -> Tensor:
        """Interpolates between the states before and after an unroll, if the setting `update` is damped or gate."""
        if self.settings.update == "damped":
            return old + (new - old) * self.settings.step_size
        if self.update_gate is None:
            return new
        return old + self.update_gate(torch.cat([old, new], dim=-1)).sigmoid() * (new - old)

    def update(self, old: Tensor, new: Tensor, unroll: int) -> Tensor:
        """The next residual stream, given the one before this unroll and the result of the blocks.

        A subclass overrides this method to define an update rule of its own.
        """
        return new

    def read(self, state: TransformerState) -> Tensor:
        """Applies the coda and the head, and returns logits [examples, answers, outputs]."""
        return self.head(self.before_the_head(state))

    def before_the_head(self, state: TransformerState) -> Tensor:
        """The head's input: the coda's normalized output at the answers, [examples, answers, width]."""
        return self.head_norm(self.through(self.coda, state).x[:, state.answers])

    def begin_segment(self, state: TransformerState, choose: Choose) -> TransformerState:
        return state._replace(choose=choose)

    def attention_weights(self, state: TransformerState) -> list[Tensor]:
        return [block.attention_weights(x, context, positions) for block, x, context, positions in state.applied]

    def split_readout(self) -> SplitReadout | None:
        head: Any = self.head
        is_plain = is_as_defined(self, Transformer, "read") and is_as_defined(head, nn.Linear, "forward")
        return SplitReadout(self.before_the_head, head) if is_plain else None

    def through(self, blocks: Iterable[Block], state: TransformerState) -> TransformerState:
        """Applies the blocks in order, and records each call in the state's `applied`."""
        x = state.x
        applied = []
        for block in blocks:
            context, encoded = state.external_keys.get(block) or _external_keys(block, state)
            applied.append(Application(block, x, context, state.positions))
            x = block(x, context, encoded, state.positions)
        return state._replace(x=x, applied=tuple(applied))

    def blocks_of(self, unroll: int) -> list[Block]:
        """The blocks of one unroll. Past the trained count, an untied loop reuses the blocks of its last unroll."""
        if self.settings.tied:
            return list(self.looped)
        depth = len(self.looped) // self.most_unrolls
        first = depth * min(unroll, self.most_unrolls - 1)
        return list(self.looped)[first : first + depth]

    def embed(self, inputs: Inputs) -> Tensor:
        several_fields = inputs.tokens.dim() == 3
        x = embed_fields(inputs.tokens, self.tokens) if several_fields else self.tokens(inputs.tokens)
        if self.values is not None:
            x = x + self.values(inputs.values)
        if self.positions is not None and self.settings.positions == "grid":
            for rows in self.get_buffer("grid_rows"):
                x = add_rows_at(x, self.positions, rows)
        elif self.positions is not None and inputs.positions is not None:
            x = x + self.positions(inputs.positions)
        elif self.positions is not None:
            x = add_rows(x, self.positions, first=0, step=1)
        # Under autocast the projection gives bfloat16, and the residual stream must not start in that.
        return self.projection(self.embedding_norm(x)).type_as(x)

    def positions_of(self, inputs: Inputs) -> Tensor:
        """The position ids: [1 or examples, positions]."""
        if inputs.positions is not None:
            return inputs.positions
        return torch.arange(inputs.tokens.shape[1], device=next(self.parameters()).device)[None]

    def start_unroll(self, state: TransformerState, unroll: int) -> Tensor:
        """The input of an unroll's first block: the state, with the unroll embedding and the injected input."""
        x = state.x
        if self.unrolls is not None:  # past the trained count, the last unroll embedding is reused
            x = add_rows(x, self.unrolls, first=min(unroll, self.most_unrolls - 1), step=0)
        if self.injection is not None:
            return self.injection(torch.cat([x, state.input], dim=-1)).type_as(x)
        if not self.settings.input_injection:
            return x
        if unroll or self.initial_state is not None:
            return x + state.input
        return state.choose(x, x + state.input)  # a fresh state already equals the input

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.stem, self.looped, self.coda)


def position_rows(settings: TransformerSettings, sizes: Sizes) -> int:
    """The number of rows in the table of position embeddings, or 0 if the model has no such table."""
    if not sizes.ordered or settings.positions not in ("learned", "grid"):
        return 0
    return sizes.length if settings.positions == "learned" else sum(1 + max(values) for values in sizes.grid)


def _grid_rows(sizes: Sizes) -> Tensor:
    """The embedding row of each position for each grid axis: [axes, positions]. Each axis has rows of its own."""
    first_rows = itertools.accumulate((1 + max(values) for values in sizes.grid), initial=0)
    return torch.tensor(
        [[first + value for value in values] for values, first in zip(sizes.grid, first_rows, strict=False)]
    )


def _position_mlp(settings: TransformerSettings, length: int) -> Any:
    mixer = PositionMLP(length, settings.mixer_hidden(length), settings.activation)
    if settings.zero_init:
        start_at_zero(mixer.down)
    return mixer


def _with_a_frozen_context(state: TransformerState) -> TransformerState:
    """Splits a state, so that only the answers go through the loop and the earlier positions become its context."""
    before = slice(state.answers.start)
    return state._replace(
        x=state.x[:, state.answers],
        input=state.input[:, state.answers],
        positions=state.positions[:, state.answers],
        answers=slice(None),
        frozen_context=(state.input[:, before], state.positions[:, before]),
    )


def _external_keys(block: Block, state: TransformerState) -> ExternalKeys:
    context = None if state.frozen_context is None else block.as_context(*state.frozen_context)
    encoded = None if state.encoder_output is None else block.cross.keys_and_values(state.encoder_output)
    return ExternalKeys(context, encoded)
