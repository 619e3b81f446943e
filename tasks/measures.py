"""Measures: whether higher or lower is better, and the bounds. This module does not import torch."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

ACCURACY = "accuracy"
LOSS = "loss"


def accuracy_of(slice_name: str) -> str:
    """The name of the accuracy on one slice of the examples."""
    return f"{slice_name}/{ACCURACY}"


@dataclass(frozen=True)
class Measure:
    better: Literal["higher", "lower"]
    bounds: tuple[float, float] = (-math.inf, math.inf)
    _: KW_ONLY
    sampled: bool = True
    """Whether the measure is a mean over examples, so that other examples would give another value."""
    has_shortcuts: bool = False
    """Whether an unbounded measure gets a best shortcut and a best unroll count. A bounded one always does."""
    per_token: bool = False
    """Whether the measure is a mean over tokens, so that models with different vocabularies cannot be compared."""

    def __post_init__(self) -> None:
        if self.better not in ("higher", "lower"):
            raise ValueError(f"better is {self.better!r}, but it should be 'higher' or 'lower'")
        if len(self.bounds) != 2 or not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds are {self.bounds!r}, but they should be a lower and a higher number")
        object.__setattr__(self, "bounds", (float(self.bounds[0]), float(self.bounds[1])))

    @property
    def bounded(self) -> bool:
        return all(map(math.isfinite, self.bounds))

    def cost(self, value: float) -> float:
        """The value with the sign that makes lower better."""
        return value if self.better == "lower" else -value


SUCCESS_RATE = Measure("higher", (0, 1))
"""The measure for a share of successful examples, such as an accuracy."""
