"""A board's geometry and its symmetries. Grids are [examples, cells], row by row, with 0 for a blank."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from tasks.draws import Draws, mix

_HASH_ROUNDS = 4


@dataclass(frozen=True)
class Board:
    size: int

    @property
    def cells(self) -> int:
        return self.size**2

    @property
    def box_rows(self) -> int:
        return int(self.size**0.5)

    @property
    def box_columns(self) -> int:
        return self.size // self.box_rows

    @cached_property
    def coordinates(self) -> tuple[tuple[int, ...], ...]:
        """Each cell's row, column and box."""
        rows, columns = zip(*(divmod(cell, self.size) for cell in range(self.cells)), strict=True)
        bands = [row // self.box_rows * self.box_rows for row in rows]
        return (
            rows,
            columns,
            tuple(band + column // self.box_columns for band, column in zip(bands, columns, strict=True)),
        )

    @cached_property
    def units(self) -> list[list[int]]:
        """The cells of each row, column and box."""
        return [
            [cell for cell, own in enumerate(values) if own == value]
            for values in self.coordinates
            for value in range(self.size)
        ]

    def keeps_the_rules(self, grids: Tensor) -> Tensor:
        """Whether each full grid has every digit once in each unit, [examples].

        A unit's powers of two reach the expected sum only if its digits all differ.
        """
        sums = (1 << grids)[:, torch.tensor(self.units)].sum(2)  # [examples, units]
        return (sums == 2 ** (self.size + 1) - 2).all(1)

    def candidates(self, grids: Tensor) -> Tensor:
        """A mask of the digits that none of a cell's units has yet, [examples, cells, digits]."""
        in_cell = F.one_hot(grids, self.size + 1)[..., 1:].bool()  # [examples, cells, digits]
        in_unit = in_cell[:, torch.tensor(self.units)].any(2)  # [examples, units, digits]
        units_of_cells = torch.tensor(self.coordinates) + self.size * torch.arange(3)[:, None]  # [3, cells]
        return ~in_unit[:, units_of_cells].any(1)

    def under_a_symmetry(self, draws: Draws, *grids: Tensor) -> list[Tensor]:
        """Applies a random symmetry to each example, and the same one to that example in each of the `grids`.

        A symmetry permutes the bands, the stacks, the lines within those and the digits, and may transpose the grid.
        """
        rows = _shuffled_in_groups(draws, self.box_columns, self.box_rows)
        columns = _shuffled_in_groups(draws, self.box_rows, self.box_columns)
        cells = self.size * rows[:, :, None] + columns[:, None, :]  # [examples, size, size]
        if self.box_rows == self.box_columns:
            cells = cells.where(draws.integers(2, 1)[:, :, None] == 0, cells.mT)
        digits = F.pad(1 + draws.permutation(self.size), (1, 0))
        return [digits.gather(1, grid.gather(1, cells.flatten(1))) for grid in grids]

    def invariant(self, grids: Tensor) -> Tensor:
        """A hash of each grid that no symmetry changes, [examples].

        In each round, a cell's hash takes in the hashes of its row and column, its band and stack, its box and its
        digit.
        """
        rows, columns, boxes = torch.tensor(self.coordinates)[:, None].expand(-1, len(grids), -1)
        directions = ((rows, rows // self.box_rows), (columns, columns // self.box_columns))
        hashes = mix(1 + (grids != 0).long())

        def summed_over(groups: Tensor, salt: int) -> Tensor:
            sums = hashes.new_zeros(len(grids), self.size + 1).scatter_add_(1, groups, hashes)
            return mix(sums.gather(1, groups) + salt)

        for _ in range(_HASH_ROUNDS):
            first, second = (mix(summed_over(lines, 1) + 3 * summed_over(bands, 2)) for lines, bands in directions)
            hashes = mix(5 * hashes + first + second + summed_over(boxes, 3) + summed_over(grids, 4))
        return hashes.sum(1)


def _shuffled_in_groups(draws: Draws, groups: int, size: int) -> Tensor:
    """Permutations that shuffle the groups, and the members within each: [examples, groups × size]."""
    within = draws.integers(2**62, groups * size).view(-1, groups, size).argsort(2)
    return (size * draws.permutation(groups)[:, :, None] + within).flatten(1)
