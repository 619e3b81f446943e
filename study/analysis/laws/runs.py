"""The training runs that a law is fitted to."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Runs:
    """Training runs as columns: each field is an array with one value for each run."""

    family: np.ndarray
    loss: np.ndarray
    flops: np.ndarray
    tokens: np.ndarray
    parameters_once: np.ndarray
    """The parameters outside the loop. For a law without unrolls, all parameters are counted here."""
    parameters_looped: np.ndarray
    unrolls: np.ndarray
    cell: np.ndarray
    """The number of the run's cell. A cell is the runs of one design, size and budget."""
    budget: np.ndarray
    """The run's share of the full budget. It is 0 for all runs of a table, or of a study without a ladder."""

    def __len__(self) -> int:
        return len(self.loss)

    def at(self, rows: np.ndarray) -> Self:
        """The runs that `rows` selects, as a mask or as indices."""
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    @property
    def families(self) -> list[str]:
        """The distinct families, in order of first occurrence."""
        return list(dict.fromkeys(self.family.tolist()))

    @property
    def cells(self) -> int:
        """The number of distinct cells."""
        return len(np.unique(self.cell))

    @property
    def parameters(self) -> np.ndarray:
        return self.parameters_once + self.parameters_looped

    def costliest(self) -> np.ndarray:
        """A mask of the runs at the largest budget, or without budgets, of the tenth with the most FLOPs."""
        if self.budget.any():
            return self.budget == self.budget.max()
        tenth = max(1, round(len(self) / 10))
        return self.flops >= np.sort(self.flops)[-tenth]


def numbered(keys: list[object]) -> np.ndarray:
    """A number for each key, which equal keys share."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return np.array([numbers[key] for key in keys])
