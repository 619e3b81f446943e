"""Sudoku as an exact cover, by Knuth's Algorithm X. It shares nothing with the generator, and so can check it."""

from collections.abc import Iterator, Sequence

from tasks.sudoku.board import Board

Move = tuple[int, int]
"""A cell and its digit."""


def solutions(board: Board, puzzle: Sequence[int]) -> Iterator[list[int]]:
    """Yields every solution of a puzzle.

    Each cell needs one digit, and each unit needs each digit once. A move meets four of those needs.
    """
    meets = {
        (cell, digit): [(3, cell, 0), *((kind, values[cell], digit) for kind, values in enumerate(board.coordinates))]
        for cell in range(board.cells)
        for digit in ([puzzle[cell]] if puzzle[cell] else range(1, board.size + 1))
    }
    open_needs: dict[tuple[int, int, int], set[Move]] = {}
    for move, needs in meets.items():
        for need in needs:
            open_needs.setdefault(need, set()).add(move)
    grid = list(puzzle)

    def make(move: Move) -> list[set[Move]]:
        closed = []
        for need in meets[move]:
            for rival in open_needs[need]:
                for other in meets[rival]:
                    if other != need:
                        open_needs[other].remove(rival)
            closed.append(open_needs.pop(need))
        return closed

    def take_back(move: Move, closed: list[set[Move]]) -> None:
        for need in reversed(meets[move]):
            open_needs[need] = closed.pop()
            for rival in open_needs[need]:
                for other in meets[rival]:
                    if other != need:
                        open_needs[other].add(rival)

    def search() -> Iterator[list[int]]:
        if not open_needs:
            yield list(grid)
            return
        fewest = min(open_needs.values(), key=len)
        for move in sorted(fewest):
            grid[move[0]] = move[1]
            closed = make(move)
            yield from search()
            take_back(move, closed)

    if len(open_needs) == 4 * board.cells:  # else the givens leave a need with no move at all
        yield from search()
