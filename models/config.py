"""The transformer's settings, and the parameters and FLOPs that follow from them."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field, model_validator
from torch import nn

from models.base import ModelConfig, Sizes
from models.counts import Blocks, product


class BlockSettings(ModelConfig):
    """What the networks that are made of our blocks share."""

    width: int = Field(64, ge=1, le=65_536, description="The size of the residual stream.")
    mlp_width: int | None = Field(None, ge=1, le=262_144, description="The MLP's size; 4 × width if unset.")
    heads: int = Field(4, ge=1, le=1024, description="Attention heads; they must divide the width.")
    norm: Literal["pre", "post"] = Field("pre", description="Layer norm before each sublayer, or after, as in BERT.")
    activation: Literal["gelu", "gelu_tanh"] = Field("gelu", description="Exact, or the approximation of ALBERT.")
    zero_init: bool = Field(True, description="Start each block's output projections at zero.")

    meaning = frozenset({"heads", "norm", "activation"})

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}")
        return self

    @property
    def hidden(self) -> int:
        return self.mlp_width or 4 * self.width

    def flops(self, sizes: Sizes, unrolls: int, every_unroll: bool) -> int:
        return self.training_flops(sizes, unrolls, every_unroll, frozen=self.parts())


class TransformerConfig(BlockSettings):
    kind: Literal["transformer"] = "transformer"
    depth: int = Field(1, ge=1, le=1024, description="The blocks inside the loop.")
    stem: int = Field(0, ge=0, le=1024, description="Untied blocks before the loop.")
    embedding_width: int | None = Field(
        None, ge=1, le=65_536, description="Embeddings of this size, projected to the width, as in ALBERT."
    )
    unroll_embeddings: bool = Field(False, description="Add a learned vector for each unroll.")
    input_injection: bool = Field(False, description="Add the loop's input again before each later unroll.")
    unroll_norm: bool = Field(False, description="Normalize the state after each unroll.")
    frozen_context: bool = Field(
        False, description="Unrolls update only the answer's position, from keys and values computed once."
    )

    def build(self, sizes: Sizes) -> nn.Module:
        from models.transformer import Transformer  # it imports this module

        return Transformer(self, sizes)

    def parts(self) -> dict[str, tuple[str, ...]]:
        return {
            "embeddings": ("tokens", "positions", "embedding_norm", "projection"),
            **({"stem": ("stem",)} if self.stem else {}),
            "looped": ("looped", "unrolls", "unroll_norm"),
            "head": ("head_norm", "head"),
        }

    def parameters(self, sizes: Sizes, cross: bool = False) -> int:
        width, norm = self.width, 2 * self.width
        block = (1 + cross) * (4 * (width + 1) * width + norm) + 2 * width * self.hidden + self.hidden + width + norm
        embedded = self.embedding_width or width
        embeddings = (sizes.vocabulary + sizes.ordered * sizes.length) * embedded
        embeddings += (embedded + 1) * width if self.embedding_width else 0
        loop = self.unroll_embeddings * self.most_unrolls(sizes) * width + self.unroll_norm * norm
        outer_norm = norm if self.norm == "pre" else 2 * embedded  # before the head, or after the embeddings
        return embeddings + (self.stem + self.depth) * block + loop + outer_norm + (width + 1) * sizes.outputs

    def training_flops(
        self,
        sizes: Sizes,
        unrolls: int,
        every_unroll: bool,
        frozen: Collection[str] = (),
        source: int = 0,
        source_live: bool = False,
    ) -> int:
        pre_norm, length, live = self.norm == "pre", sizes.length, "embeddings" not in frozen
        stem, looped = (
            Blocks(self.width, self.hidden, pre_norm, part not in frozen, source, source_live)
            for part in ("stem", "looped")
        )
        total = product(length * (self.embedding_width or 0) * self.width, live, live)
        total += stem.chain(self.stem, length, live) + self.stem * stem.source_memory()
        live = stem.leaves_live(live) if self.stem else live
        entering = live or (looped.trains and self.unroll_embeddings)
        if self.frozen_context:
            context = length - sizes.answers
            first, later = (
                looped.update(sizes.answers, context, given, live) for given in (entering, looped.leaves_live(live))
            )
            total += self.depth * looped.memory(context, live) + first + (self.depth * unrolls - 1) * later
        else:
            total += looped.chain(self.depth * unrolls, length, entering) + self.depth * looped.source_memory()
        readouts, head = (unrolls if every_unroll else 1) * sizes.answers, "head" not in frozen
        return total + product(
            readouts * self.width * sizes.outputs, looped.leaves_live(live) or (head and pre_norm), head
        )

    def check_fits(self, sizes: Sizes) -> None:
        if self.frozen_context and (sizes.causal or sizes.answers * sizes.stride >= sizes.length):
            raise ValueError("frozen_context needs a task whose answers come all at once, after a context")

    def idle_settings(self, sizes: Sizes) -> dict[str, str]:
        idle = super().idle_settings(sizes)
        if self.most_unrolls(sizes) == 1:
            idle["input_injection"] = "the model has one unroll"
        return idle
