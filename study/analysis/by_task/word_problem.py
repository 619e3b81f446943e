"""The word problem: how many positions an unroll solves."""

from statistics import linear_regression

from study.analysis.difficulty import Grid

SOLVED = 0.9
"""A length counts as solved from this accuracy on."""


def longest_solved(cells: Grid) -> dict[int, int]:
    """The greatest length up to which every scored length is solved, by unroll count. 0 if none is solved."""
    longest = {}
    for unrolls in sorted({count for _, count in cells}):
        longest[unrolls] = 0
        for length in sorted(length for length, count in cells if count == unrolls):
            if cells[length, unrolls] < SOLVED:
                break
            longest[unrolls] = length
    return longest


def positions_per_unroll(longest: dict[int, int], trained_unrolls: int) -> float | None:
    """The slope of the longest solved length against the unroll count, up to the trained count.

    The point (0, 0) is one of the fitted points. Returns None if there are fewer than two others.
    """
    points = {0: 0} | {unrolls: length for unrolls, length in longest.items() if unrolls <= trained_unrolls}
    return linear_regression(list(points), list(points.values())).slope if len(points) > 2 else None
