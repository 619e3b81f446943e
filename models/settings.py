"""The settings of our networks. Each field is a key under `model` in a space file."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class BlockSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    width: int = Field(64, ge=1, le=65_536, description="The size of the residual stream.")
    mlp_width: int | None = Field(None, ge=1, le=262_144, description="The MLP's size; 4 × width if unset.")
    mlp_ratio: float | None = Field(None, gt=0, le=64, description="The MLP's size as a multiple of the width.")
    heads: int = Field(4, ge=1, le=1024, description="Attention heads; they must divide the width.")
    norm: Literal["pre", "post"] = Field("pre", description="Layer norm before each sublayer, or after, as in BERT.")
    activation: Literal["gelu", "gelu_tanh"] = Field("gelu", description="Exact, or the approximation of ALBERT.")
    zero_init: bool = Field(True, description="Start each block's output projections at zero.")

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}")
        return self

    @property
    def hidden(self) -> int:
        return self.mlp_width or max(1, round((self.mlp_ratio or 4) * self.width))

    def idle_block_settings(self) -> dict[str, str]:
        return {"mlp_ratio": "mlp_width gives the MLP's size"} if self.mlp_width else {}


class TransformerSettings(BlockSettings):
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


class SideSettings(BaseModel):
    """What the encoder and the decoder of one model do not share."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    depth: int = Field(2, ge=1, le=1024, description="Its blocks; those inside the loop, if it is looped.")
    stem: int = Field(0, ge=0, le=1024, description="Untied blocks before those.")
    mlp_width: int | None = Field(None, ge=1, le=262_144, description="In place of model.mlp_width.")
