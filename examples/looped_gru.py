"""A looped network that is no transformer: each unroll is one pass of a GRU over the state and the input."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from study.plugin import Inputs, Looped, ModelConfig, Sizes, State


class LoopedGru(Looped):
    def __init__(self, width: int, sizes: Sizes) -> None:
        super().__init__()
        self.stride = sizes.stride
        self.embed = nn.Embedding(sizes.vocabulary, width)
        self.gru = nn.GRU(2 * width, width, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, sizes.outputs)

    def begin(self, inputs: Inputs) -> State:
        tokens = inputs.tokens.reshape(*inputs.tokens.shape[:2], -1)  # [examples, positions, fields]
        embedded = (self.embed(tokens.clamp(min=0)) * (tokens[..., None] >= 0)).sum(2)
        return State(embedded, input=(embedded, inputs.answers))

    def step(self, state: State, unroll: int) -> State:
        embedded, _ = state.input
        return state._replace(x=self.norm(state.x + self.gru(torch.cat([state.x, embedded], dim=2))[0]))

    def read(self, state: State) -> Tensor:
        _, answers = state.input
        return self.head(state.x[:, -answers * self.stride :: self.stride])


class LoopedGruConfig(ModelConfig):
    kind: Literal["looped_gru"] = "looped_gru"
    width: int = Field(32, ge=1)

    def build(self, sizes: Sizes) -> nn.Module:
        return LoopedGru(self.width, sizes)

    def parts(self) -> dict[str, tuple[str, ...]]:
        return {"embeddings": ("embed",), "looped": ("gru", "norm"), "head": ("head",)}
