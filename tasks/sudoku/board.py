"""A board's geometry and its symmetries. Grids are [examples, cells], row by row, with 0 for a blank."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from tasks.draws import Draws, mix

_ROUNDS = 4  # of refining a grid's hash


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
        """[examples], of full grids. So many powers of two have this sum only if they all differ."""
        return ((1 << grids)[:, torch.tensor(self.units)].sum(2) == 2 ** (self.size + 1) - 2).all(1)

    def candidates(self, grids: Tensor) -> Tensor:
        """[examples, cells, digits]: those that none of a cell's units has."""
        in_unit = F.one_hot(grids, self.size + 1)[..., 1:].bool()[:, torch.tensor(self.units)].any(2)
        return ~in_unit[:, torch.tensor(self.coordinates) + self.size * torch.arange(3)[:, None]].any(1)

    def under_a_symmetry(self, draws: Draws, *grids: Tensor) -> list[Tensor]:
        """The same random one for each example of every grid. Bands, stacks and their lines move, and digits change."""
        rows = _shuffled_in_groups(draws, self.box_columns, self.box_rows)
        columns = _shuffled_in_groups(draws, self.box_rows, self.box_columns)
        cells = self.size * rows[:, :, None] + columns[:, None, :]  # [examples, size, size]
        if self.box_rows == self.box_columns:
            cells = cells.where(draws.integers(2, 1)[:, :, None] == 0, cells.mT)
        digits = F.pad(1 + draws.permutation(self.size), (1, 0))
        return [digits.gather(1, grid.gather(1, cells.flatten(1))) for grid in grids]

    def invariant(self, grids: Tensor) -> Tensor:
        """[examples]: a hash that no symmetry changes.

        In each round, a cell's hash takes in those of its lines, its band and stack, its box and its digit.
        """
        rows, columns, boxes = torch.tensor(self.coordinates)[:, None].expand(-1, len(grids), -1)
        directions = ((rows, rows // self.box_rows), (columns, columns // self.box_columns))
        hashes = mix(1 + (grids != 0).long())

        def summed_over(groups: Tensor, salt: int) -> Tensor:
            sums = hashes.new_zeros(len(grids), self.size + 1).scatter_add_(1, groups, hashes)
            return mix(sums.gather(1, groups) + salt)

        for _ in range(_ROUNDS):
            first, second = (mix(summed_over(lines, 1) + 3 * summed_over(bands, 2)) for lines, bands in directions)
            hashes = mix(5 * hashes + first + second + summed_over(boxes, 3) + summed_over(grids, 4))
        return hashes.sum(1)


def _shuffled_in_groups(draws: Draws, groups: int, size: int) -> Tensor:
    """[examples, groups × size]."""
    within = draws.integers(2**62, groups * size).view(-1, groups, size).argsort(2)
    return (size * draws.permutation(groups)[:, :, None] + within).flatten(1)
