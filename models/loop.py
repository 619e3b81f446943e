"""How many unrolls a model runs."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Loop(BaseModel):
    """How often the looped blocks are applied."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["fixed", "dynamic", "aligned"] = Field(
        "fixed", description="A set count, one drawn for each step, or the difficulty plus a margin."
    )
    unrolls: int = Field(1, ge=1, le=4096, description="The count of a fixed loop.")
    min_unrolls: int = Field(2, ge=1, le=4096, description="The least that a dynamic loop draws.")
    max_unrolls: int = Field(8, ge=1, le=4096, description="The most that it draws, and its count when scored.")
    margin: int = Field(0, ge=0, le=4096, description="The unrolls of an aligned loop beyond the difficulty.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.kind == "dynamic" and self.min_unrolls > self.max_unrolls:
            raise ValueError(f"min_unrolls ({self.min_unrolls}) is above max_unrolls ({self.max_unrolls})")
        return self

    def counts(self, difficulty: int) -> range:
        """The unroll counts that a training step may have."""
        if self.kind == "dynamic":
            return range(self.min_unrolls, self.max_unrolls + 1)
        count = self.unrolls if self.kind == "fixed" else difficulty + self.margin
        return range(count, count + 1)

    def scored(self, difficulty: int) -> int:
        """The count when the model is scored: the most that training has."""
        return self.counts(difficulty)[-1]

    def idle_settings(self) -> dict[str, str]:
        owners = {"unrolls": "fixed", "min_unrolls": "dynamic", "max_unrolls": "dynamic", "margin": "aligned"}
        return {
            name: f"it belongs to a loop of kind {owner}, and this one is {self.kind}"
            for name, owner in owners.items()
            if owner != self.kind
        }
