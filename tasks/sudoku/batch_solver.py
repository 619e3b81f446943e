"""Solves many puzzles at once with numpy, by filling in singles and backtracking where none is left.

A puzzle's state is a bit mask for each cell, with a bit for each digit that the cell can still take. The puzzles are
the last axis of every array, so that each operation runs over all of them.
"""

import numpy as np

from tasks.sudoku.board import Board

# A round costs much the same for one puzzle as for dozens, so the last few, and the hardest, are left to the caller.
_FEWEST_PUZZLES = 8
_MOST_ROUNDS = 2000


def solve_batch(board: Board, givens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a solution of each puzzle, [puzzles, cells], and whether singles alone found it, [puzzles].

    `givens` is [puzzles, cells]. A solution is all zeros if the puzzle has none, or if the search gave up on it.
    """
    count = len(givens)
    every_digit = (1 << board.size) - 1
    units = np.array(board.units)  # [units, size]: the cells of each
    units_of_cells = np.array(board.coordinates) + board.size * np.arange(3)[:, None]  # [3, cells]

    solutions = np.zeros((count, board.cells), np.int8)
    has_guessed = np.zeros(count, bool)
    alternatives = np.zeros((board.cells, count, board.cells), np.uint16)  # [depth, puzzles, cells]: a stack for each
    depth = np.zeros(count, np.int64)
    puzzles = np.arange(count)  # those that are still being searched
    states = np.where(givens > 0, 1 << givens >> 1, every_digit).astype(np.uint16).T.copy()  # [cells, puzzles]
    for _ in range(_MOST_ROUNDS):
        if len(puzzles) < _FEWEST_PUZZLES:
            break
        before = states
        states, has_failed = _with_singles(before, units, units_of_cells, every_digit)
        is_stuck = (states == before).all(0) & ~has_failed
        is_full = ~(states & (states - 1)).any(0)
        is_solved = is_stuck & is_full
        solutions[puzzles[is_solved]] = 1 + np.bitwise_count(states[:, is_solved] - 1).T

        guessing = np.flatnonzero(is_stuck & ~is_full)
        owners = puzzles[guessing]
        states[:, guessing], without_the_guess = _guess(states[:, guessing])
        alternatives[depth[owners], owners] = without_the_guess.T
        depth[owners] += 1
        has_guessed[owners] = True

        has_no_solution = has_failed & (depth[puzzles] == 0)
        backtracking = np.flatnonzero(has_failed & ~has_no_solution)
        owners = puzzles[backtracking]
        depth[owners] -= 1
        states[:, backtracking] = alternatives[depth[owners], owners].T

        goes_on = ~(is_solved | has_no_solution)
        puzzles = puzzles[goes_on]
        states = states.compress(goes_on, axis=1)
    return solutions, solutions.all(1) & ~has_guessed


def _with_singles(
    states: np.ndarray, units: np.ndarray, units_of_cells: np.ndarray, every_digit: int
) -> tuple[np.ndarray, np.ndarray]:
    """One round of naked and hidden singles. Returns the new states, and which puzzles meet a contradiction."""
    is_filled = (states & (states - 1)) == 0  # [cells, puzzles]
    placed, placed_twice = _digits_in_units(states * is_filled, units)  # [units, puzzles]
    taken = np.bitwise_or.reduce(placed[units_of_cells])  # [cells, puzzles]
    states = states & ~(taken * ~is_filled)

    possible, possible_twice = _digits_in_units(states, units)
    hidden = states & np.bitwise_or.reduce((possible & ~possible_twice)[units_of_cells])  # [cells, puzzles]
    states = hidden | (states * (hidden == 0))

    has_a_bad_unit = ((placed_twice != 0) | (possible != every_digit)).any(0)
    has_a_bad_cell = ((states == 0) | ((hidden & (hidden - 1)) != 0)).any(0)
    return states, has_a_bad_unit | has_a_bad_cell


def _digits_in_units(states: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The digits that each unit has at least once, and those that it has at least twice, as masks [units, puzzles]."""
    once = np.zeros((len(units), states.shape[1]), states.dtype)
    twice = np.zeros_like(once)
    for cells in units.T:
        digits = states[cells]
        twice |= once & digits
        once |= digits
    return once, twice


def _guess(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Guesses the lowest digit of an open cell with the fewest candidates. Returns the states with and without it."""
    candidates = np.bitwise_count(states)  # [cells, puzzles]
    cells = np.where(candidates > 1, candidates, 255).argmin(0)  # [puzzles]
    chosen = cells, np.arange(len(cells))
    with_the_guess = states.copy()
    without_the_guess = states.copy()
    without_the_guess[chosen] &= states[chosen] - 1
    with_the_guess[chosen] ^= without_the_guess[chosen]
    return with_the_guess, without_the_guess
