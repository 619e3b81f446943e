"""The transformer's settings, and the parameters and FLOPs that follow from them."""

from typing import Literal, Self

from pydantic import Field, model_validator
from torch import nn

from models.base import ModelConfig, Sizes


class TransformerConfig(ModelConfig):
    kind: Literal["transformer"] = "transformer"
    width: int = Field(64, ge=1, le=65_536, description="The size of the residual stream.")
    mlp_width: int | None = Field(None, ge=1, le=262_144, description="The MLP's size; 4 × width if unset.")
    heads: int = Field(4, ge=1, le=1024, description="Attention heads; they must divide the width.")
    depth: int = Field(1, ge=1, le=1024, description="The blocks inside the loop.")
    stem: int = Field(0, ge=0, le=1024, description="Untied blocks before the loop.")
    norm: Literal["pre", "post"] = Field("pre", description="Layer norm before each sublayer, or after, as in BERT.")
    activation: Literal["gelu", "gelu_tanh"] = Field("gelu", description="Exact, or the approximation of ALBERT.")
    embedding_width: int | None = Field(
        None, ge=1, le=65_536, description="Embeddings of this size, projected to the width, as in ALBERT."
    )
    zero_init: bool = Field(True, description="Start each block's output projections at zero.")
    unroll_embeddings: bool = Field(False, description="Add a learned vector for each unroll.")
    input_injection: bool = Field(False, description="Add the loop's input again before each later unroll.")
    unroll_norm: bool = Field(False, description="Normalize the state after each unroll.")
    frozen_context: bool = Field(
        False, description="Unrolls update only the answer's position, from keys and values computed once."
    )

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}")
        return self

    @property
    def hidden(self) -> int:
        return self.mlp_width or 4 * self.width

    def build(self, sizes: Sizes) -> nn.Module:
        from models.transformer import Transformer  # it imports this module

        return Transformer(self, sizes)

    def parameters(self, sizes: Sizes) -> int:
        width, norm = self.width, 2 * self.width
        block = 4 * (width + 1) * width + 2 * width * self.hidden + self.hidden + width + 2 * norm
        embedded = self.embedding_width or width
        embeddings = (sizes.vocabulary + sizes.ordered * sizes.length) * embedded
        embeddings += (embedded + 1) * width if self.embedding_width else 0
        loop = self.unroll_embeddings * self.most_unrolls(sizes) * width + self.unroll_norm * norm
        outer_norm = norm if self.norm == "pre" else 2 * embedded  # before the head, or after the embeddings
        return embeddings + (self.stem + self.depth) * block + loop + outer_norm + (width + 1) * sizes.classes

    def flops(self, sizes: Sizes, unrolls: int, every_unroll: bool) -> int:
        """Leaves out all that is no matrix product: embeddings, norms, softmax, biases and GELU."""
        width, length = self.width, sizes.length

        def update(queries: int, keys: int) -> int:  # query and output projections, attention, MLP
            return queries * (2 * width * width + 2 * keys * width + 2 * width * self.hidden)

        def memory(keys: int) -> int:  # key and value projections
            return keys * 2 * width * width

        block = update(length, length) + memory(length)
        if self.frozen_context:
            context = length - sizes.answers
            looped = memory(context) + unrolls * update(sizes.answers, context)
        else:
            looped = unrolls * block
        head = (unrolls if every_unroll else 1) * sizes.answers * width * sizes.classes
        projection = length * (self.embedding_width or 0) * width
        return 2 * (projection + self.stem * block + self.depth * looped + head)

    def check_fits(self, sizes: Sizes) -> None:
        if self.frozen_context and sizes.answers * sizes.stride >= sizes.length:
            raise ValueError("frozen_context needs a task whose answers come after a context")

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.most_unrolls(sizes) == 1:
            idle["input_injection"] = "the model has one unroll"
        return idle
