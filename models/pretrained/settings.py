"""The settings of a looped pretrained model, and the layers of the source that they pick."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Window(NamedTuple):
    """The numbers of the source's layers in each part, counted from 0. A layer that is in no part is dropped."""

    stem: range
    looped: range
    coda: range


class PretrainedSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    stem: int = Field(0, ge=0, le=1024, description="The source's first layers, which run once.")
    skip: int = Field(0, ge=0, le=1024, description="Layers after the stem that are dropped.")
    depth: int | None = Field(None, ge=1, le=1024, description="The next layers, which loop; all the rest if unset.")
    coda: int | None = Field(
        None, ge=0, le=1024, description="The source's last layers, which run once; all after the loop if unset."
    )
    update: Literal["replace", "damped"] = Field(
        "replace", description="Take an unroll's result, or move towards it by step_size."
    )
    step_size: float = Field(0.5, gt=0, le=1, description="The share of an unroll's change that a damped update takes.")
    input_injection: Literal[False, "concat"] = Field(
        False, description="With concat, a linear map of the state and the loop's input comes before each unroll."
    )
    tied: bool = Field(True, description="All unrolls share their layers; else each starts with a copy of them.")

    def window(self, layers: int) -> Window:
        """Raises ValueError if a source with this many layers has too few."""
        first = self.stem + self.skip
        needed = first + (self.depth or 1) + (self.coda or 0)
        if needed > layers:
            raise ValueError(f"stem, skip, depth and coda need {needed} layers, and the source has {layers}")
        stop = first + self.depth if self.depth else layers - (self.coda or 0)
        start_of_the_coda = stop if self.coda is None else layers - self.coda
        return Window(range(self.stem), range(first, stop), range(start_of_the_coda, layers))
