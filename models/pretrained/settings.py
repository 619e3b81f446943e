"""The settings of a looped pretrained model, and the layers of the source that they pick."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Window(NamedTuple):
    """The indices of the source's layers in each part, counted from 0. A layer that is in no part is dropped."""

    stem: range
    looped: range
    coda: range


class PretrainedSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    stem: int = Field(0, ge=0, le=1024, description="How many of the source's first layers run once.")
    skip: int = Field(0, ge=0, le=1024, description="How many layers after the stem are dropped.")
    depth: int | None = Field(
        None, ge=1, le=1024, description="How many layers loop, after the stem and the skip; all the rest if unset."
    )
    coda: int | None = Field(
        None, ge=0, le=1024, description="How many of the source's last layers run once; all after the loop if unset."
    )
    update: Literal["replace", "damped"] = Field(
        "replace", description="Whether an unroll's result replaces the state, or moves it by step_size."
    )
    step_size: float = Field(0.5, gt=0, le=1, description="The share of an unroll's change that a damped update takes.")
    input_injection: Literal[False, "concat"] = Field(
        False, description="With concat, a linear map of the state and the loop's input comes before each unroll."
    )
    tied: bool = Field(True, description="Whether all unrolls share their layers; else each starts with a copy.")

    def window(self, layers: int) -> Window:
        """The layers of each part, in a source with this many. Raises ValueError if the source has too few."""
        first = self.stem + self.skip
        needed = first + (self.depth or 1) + (self.coda or 0)
        if needed > layers:
            raise ValueError(f"stem, skip, depth and coda need {needed} layers, and the source has {layers}")
        stop = first + self.depth if self.depth else layers - (self.coda or 0)
        start_of_the_coda = stop if self.coda is None else layers - self.coda
        return Window(range(self.stem), range(first, stop), range(start_of_the_coda, layers))
