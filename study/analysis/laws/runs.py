"""The training runs that a law is fitted to."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Runs:
    """Each field has a value for every run."""

    family: np.ndarray
    loss: np.ndarray
    flops: np.ndarray
    tokens: np.ndarray
    parameters_once: np.ndarray
    """Those that a token passes once. A law without unrolls has all parameters here."""
    parameters_looped: np.ndarray
    unrolls: np.ndarray
    cell: np.ndarray
    """A number that the runs of one design, size and budget share."""
    budget: np.ndarray
    """A number that rises with the budget, and that the runs of one budget share. It is 0 in a table."""

    def __len__(self) -> int:
        return len(self.loss)

    def at(self, rows: np.ndarray) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    @property
    def families(self) -> list[str]:
        """In the order in which they first occur."""
        return list(dict.fromkeys(self.family.tolist()))

    @property
    def cells(self) -> int:
        return len(np.unique(self.cell))

    @property
    def parameters(self) -> np.ndarray:
        return self.parameters_once + self.parameters_looped

    def costliest(self) -> np.ndarray:
        """Whether each run has the largest budget, or in a table, whether its cell is among the costliest tenth."""
        if self.budget.any():
            return self.budget == self.budget.max()
        return self.flops >= np.sort(self.flops)[-max(1, round(len(self) / 10))]


def numbered(keys: list[object]) -> np.ndarray:
    """A number for each key, which equal keys share."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys])
