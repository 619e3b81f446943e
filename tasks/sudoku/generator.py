"""Makes puzzles that have one solution, and fills in those of files. It is a search on the bits of one large number.

That number has a field for each need: a cell needs a digit, and a unit needs each digit. A field has a bit for each
move that can still meet its need, and a guard bit above them. So one subtraction looks at every field at once.
"""

import random
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_, or_

from tasks.sudoku.board import Board


class Search:
    """A move is `cell × size + digit - 1`."""

    def __init__(self, board: Board) -> None:
        size = board.size
        self._size = size
        self._cells = board.cells
        needs = [[size * cell + digit for digit in range(size)] for cell in range(board.cells)]
        needs += [[size * cell + digit for cell in unit] for unit in board.units for digit in range(size)]
        self._move_at = {
            (size + 1) * field + bit: move for field, own in enumerate(needs) for bit, move in enumerate(own)
        }
        self._bits = [0] * (size * board.cells)
        for bit, move in self._move_at.items():
            self._bits[move] |= 1 << bit
        self._every_move = reduce(or_, self._bits)
        self._left_by = [self._every_move] * len(self._bits)
        """For each move, itself and those that it does not rule out."""
        for own in needs:
            together = reduce(or_, (self._bits[move] for move in own))
            for move in own:
                self._left_by[move] &= ~together | self._bits[move]
        self._ones = sum(1 << (size + 1) * field for field in range(len(needs)))
        self._guards = self._ones << size

    def solutions(self, puzzle: Sequence[int]) -> Iterator[list[int]]:
        return map(self._grid, self._search(*self._after(self._moves(puzzle))))

    def is_solved_by_singles(self, puzzle: Sequence[int]) -> bool:
        """A naked single is a cell's only candidate, and a hidden one a digit's only place in a unit."""
        left, made = self._with_singles(*self._after(self._moves(puzzle)))
        return bool(left) and left == made

    def puzzle(self, luck: random.Random, fewest_givens: int) -> tuple[list[int], list[int]]:
        """With its solution. It fills a grid at random, and clears each cell if no other solution comes of it."""
        solution = self._grid(next(self._search(self._every_move, 0, luck)))
        givens = self._moves(solution)
        for move in luck.sample(givens, len(givens)):
            others = [other for other in givens if other != move]
            left, made = self._after(others)
            if len(others) >= fewest_givens and not any(self._search(left & ~self._bits[move], made)):
                givens = others
        cells = {move // self._size for move in givens}
        return [digit * (cell in cells) for cell, digit in enumerate(solution)], solution

    def _moves(self, puzzle: Sequence[int]) -> list[int]:
        return [self._size * cell + digit - 1 for cell, digit in enumerate(puzzle) if digit]

    def _after(self, moves: Sequence[int]) -> tuple[int, int]:
        """The moves that are left, and those that are made."""
        left = reduce(and_, map(self._left_by.__getitem__, moves), self._every_move)
        return left, reduce(or_, map(self._bits.__getitem__, moves), 0)

    def _grid(self, left: int) -> list[int]:
        fields = left % (1 << (self._size + 1) * self._cells)
        return [(fields >> (self._size + 1) * cell & (1 << self._size) - 1).bit_length() for cell in range(self._cells)]

    def _not_empty(self, fields: int) -> int:
        """The guards of those fields."""
        return ((fields | self._guards) - self._ones) & self._guards

    def _less_one(self, fields: int) -> int:
        """Each without its lowest bit."""
        return fields & ((fields | self._guards) - self._ones)

    def _with_singles(self, left: int, made: int) -> tuple[int, int]:
        """Makes every move that is the last for some need. None is left if some need cannot be met."""
        while self._not_empty(left) == self._guards:
            lone = self._guards ^ self._not_empty(self._less_one(left))
            forced = left & (lone - (lone >> self._size)) & ~made
            if not forced:
                return left, made
            while forced:
                move = self._move_at[forced.bit_length() - 1]
                left &= self._left_by[move]
                made |= self._bits[move]
                forced &= left ^ self._bits[move]
        return 0, made

    def _search(self, left: int, made: int, luck: random.Random | None = None) -> Iterator[int]:
        """It tries one move of a need that has two, if there is any, and then goes on without that move."""
        while True:
            left, made = self._with_singles(left, made)
            if left and left == made:
                yield left
            if left in (0, made):
                return
            several = self._less_one(left)
            open_needs = self._not_empty(several)
            guard = ((open_needs ^ self._not_empty(self._less_one(several))) or open_needs).bit_length() - 1
            bits = [bit for bit in range(guard - self._size, guard) if left >> bit & 1]
            move = self._move_at[luck.choice(bits) if luck else bits[0]]
            yield from self._search(left & self._left_by[move], made | self._bits[move], luck)
            left &= ~self._bits[move]
