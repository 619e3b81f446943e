"""Generates puzzles that have one solution, and solves the puzzles of files, by a search on one large integer.

A *move* puts a digit into a cell. A *need* is a constraint: each cell needs a digit, and each unit needs each digit.
The integer has a bit field for each need, with a bit for each move that can still meet it, and a guard bit above those.
So one subtraction tests all fields at once.
"""

import random
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_, or_

from tasks.sudoku.board import Board


class Search:
    """A backtracking search for one board. A move is numbered `cell × size + digit - 1`.

    The state is two sets of bits: `left` has the moves that are not ruled out, and `made` those that have been made.
    """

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
        self._compatible_with = [self._every_move] * len(self._bits)
        """For each move, the bits of that move and of all moves that it does not rule out."""
        for own in needs:
            together = reduce(or_, (self._bits[move] for move in own))
            for move in own:
                self._compatible_with[move] &= ~together | self._bits[move]
        self._ones = sum(1 << (size + 1) * field for field in range(len(needs)))
        self._guards = self._ones << size

    def solutions(self, puzzle: Sequence[int]) -> Iterator[list[int]]:
        """Yields every solution of a puzzle."""
        return map(self._grid, self._search(*self._after(self._moves(puzzle))))

    def is_solved_by_singles(self, puzzle: Sequence[int]) -> bool:
        """Whether filling in singles solves the puzzle, with no guess.

        A naked single is a cell's only candidate, and a hidden single is a digit's only place in a unit.
        """
        left, made = self._with_singles(*self._after(self._moves(puzzle)))
        return bool(left) and left == made

    def puzzle(self, rng: random.Random, fewest_givens: int) -> tuple[list[int], list[int]]:
        """A random puzzle and its solution.

        It fills a grid at random, and then clears cells for as long as the solution stays unique and `fewest_givens`
        remain.
        """
        solution = self._grid(next(self._search(self._every_move, 0, rng)))
        givens = self._moves(solution)
        for move in rng.sample(givens, len(givens)):
            others = [other for other in givens if other != move]
            left, made = self._after(others)
            if len(others) >= fewest_givens and not any(self._search(left & ~self._bits[move], made)):
                givens = others
        cells = {move // self._size for move in givens}
        return [digit * (cell in cells) for cell, digit in enumerate(solution)], solution

    def _moves(self, puzzle: Sequence[int]) -> list[int]:
        """The moves that a puzzle's givens stand for."""
        return [self._size * cell + digit - 1 for cell, digit in enumerate(puzzle) if digit]

    def _after(self, moves: Sequence[int]) -> tuple[int, int]:
        """The state `(left, made)` after these moves on an empty board."""
        left = reduce(and_, map(self._compatible_with.__getitem__, moves), self._every_move)
        return left, reduce(or_, map(self._bits.__getitem__, moves), 0)

    def _grid(self, left: int) -> list[int]:
        """The digits of a solved state, which are read from the cells' fields."""
        width = self._size + 1  # a field's moves and its guard
        moves_mask = (1 << self._size) - 1
        fields = left % (1 << (width * self._cells))
        return [((fields >> (width * cell)) & moves_mask).bit_length() for cell in range(self._cells)]

    def _not_empty(self, fields: int) -> int:
        """The guard bits of the fields that have any bit set."""
        return ((fields | self._guards) - self._ones) & self._guards

    def _without_lowest_bits(self, fields: int) -> int:
        """Clears the lowest set bit of every field."""
        return fields & ((fields | self._guards) - self._ones)

    def _with_singles(self, left: int, made: int) -> tuple[int, int]:
        """Makes every move that is the only one left for some need. `left` becomes 0 if a need cannot be met."""
        while self._not_empty(left) == self._guards:
            lone = self._guards ^ self._not_empty(self._without_lowest_bits(left))
            forced = left & (lone - (lone >> self._size)) & ~made
            if not forced:
                return left, made
            while forced:
                move = self._move_at[forced.bit_length() - 1]
                left &= self._compatible_with[move]
                made |= self._bits[move]
                forced &= left ^ self._bits[move]
        return 0, made

    def _search(self, left: int, made: int, rng: random.Random | None = None) -> Iterator[int]:
        """Yields every solved state. With `rng`, the guesses are random.

        It branches on a need with two moves left, if there is one: first with one of its moves, and then without that
        move.
        """
        while True:
            left, made = self._with_singles(left, made)
            if left and left == made:
                yield left
            if left in (0, made):
                return
            several = self._without_lowest_bits(left)
            open_needs = self._not_empty(several)
            needs_with_two_moves = open_needs ^ self._not_empty(self._without_lowest_bits(several))
            guard = (needs_with_two_moves or open_needs).bit_length() - 1
            bits = [bit for bit in range(guard - self._size, guard) if left >> bit & 1]
            move = self._move_at[rng.choice(bits) if rng else bits[0]]
            yield from self._search(left & self._compatible_with[move], made | self._bits[move], rng)
            left &= ~self._bits[move]
