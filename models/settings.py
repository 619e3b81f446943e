"""The settings of the built-in networks. Each field is a key under `model` in a space file."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class BlockSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    width: int = Field(64, ge=1, le=65_536, description="The size of the residual stream.")
    mlp_width: int | None = Field(None, ge=1, le=262_144, description="The MLP's size; 4 × width if unset.")
    mlp_ratio: float | None = Field(None, gt=0, le=64, description="The MLP's size as a multiple of the width.")
    heads: int = Field(4, ge=1, le=1024, description="Attention heads; they must divide the width.")
    norm: Literal["pre", "post", "sandwich"] = Field(
        "pre", description="A norm before each sublayer, after its residual sum as in BERT, or in both places."
    )
    normalizer: Literal["layer", "rms"] = Field("layer", description="Layer norm, or RMS norm.")
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = Field(
        "gelu", description="Exact GELU, the approximation of ALBERT, or a gated MLP."
    )
    positions: Literal["learned", "none", "rotary", "alibi", "grid"] = Field(
        "learned", description="How the model sees order. With learned or grid, it takes no longer inputs."
    )
    zero_init: bool = Field(True, description="Start each block's output projections at zero.")
    tied: bool = Field(True, description="All unrolls share their blocks; else each has blocks of its own.")

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if getattr(self, "mixer", "attention") != "attention":
            return self
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise ValueError(f"rotary positions turn pairs of features, and a head has {self.width // self.heads}")
        return self

    @property
    def hidden(self) -> int:
        """The hidden width of a block's MLP."""
        return self.mlp_width or max(1, round((self.mlp_ratio or 4) * self.width))


class TransformerSettings(BlockSettings):
    depth: int = Field(1, ge=1, le=1024, description="The blocks inside the loop.")
    stem: int = Field(0, ge=0, le=1024, description="Untied blocks before the loop.")
    coda: int = Field(0, ge=0, le=1024, description="Untied blocks after the loop.")
    embedding_width: int | None = Field(
        None, ge=1, le=65_536, description="Embeddings of this size, projected to the width, as in ALBERT."
    )
    tie_embeddings: bool = Field(False, description="The head shares its weights with the token embeddings.")
    unroll_embeddings: bool = Field(False, description="Add a learned vector for each unroll.")
    input_injection: bool | Literal["concat"] = Field(
        False, description="Add the loop's input to the state before each unroll, or map the two to one."
    )
    initial_state: Literal["input", "zero", "random"] = Field("input", description="The state that the loop starts in.")
    unroll_norm: bool = Field(False, description="Normalize the state after each unroll.")
    mixer: Literal["attention", "mlp"] = Field("attention", description="What carries information across positions.")
    update: Literal["replace", "gate", "damped", "scaled"] = Field(
        "replace",
        description="Take an unroll's result, a learned or a set share of it, or 1 / unrolls of each residual branch.",
    )
    step_size: float = Field(0.5, gt=0, le=1, description="The share of an unroll's change that a damped update takes.")
    update_bias: float = Field(-2, ge=-100, le=100, description="The initial bias of the update gate.")
    frozen_context: bool = Field(
        False, description="Unrolls update only the answer's position, from keys and values computed once."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.initial_state != "input" and not self.input_injection:
            raise ValueError(
                f"with initial_state {self.initial_state}, the loop needs input_injection to see its input"
            )
        if self.mixer == "mlp" and self.positions in ("rotary", "alibi"):
            raise ValueError(f"{self.positions} positions act on attention, which mixer: mlp replaces")
        if self.mixer == "mlp" and self.frozen_context:
            raise ValueError("a frozen context is read by attention, which mixer: mlp replaces")
        if self.tie_embeddings and self.embedding_width:
            raise ValueError("tie_embeddings needs embeddings of the model's width, so leave embedding_width out")
        return self

    def mixer_hidden(self, length: int) -> int:
        """The hidden width of the MLP across positions, which has the same expansion ratio as the block's MLP."""
        return max(1, round(length * self.hidden / self.width))


class SideSettings(BaseModel):
    """What the encoder and the decoder of one model do not share."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    depth: int = Field(2, ge=1, le=1024, description="The side's blocks. In a looped side, the blocks inside the loop.")
    stem: int = Field(0, ge=0, le=1024, description="Untied blocks at the start of the side.")
    mlp_width: int | None = Field(
        None, ge=1, le=262_144, description="The side's MLP size, in place of model.mlp_width."
    )
