"""The word problem: how many positions an unroll solves."""

import itertools
from statistics import linear_regression

from study.analysis.difficulty import Grid

SOLVED = 0.9


def longest_solved(cells: Grid) -> dict[int, int]:
    """By unroll count, the greatest length up to which every scored length is solved."""
    lengths = sorted({length for length, _ in cells})
    longest = {}
    for unrolls in sorted({unrolls for _, unrolls in cells}):
        scored = [length for length in lengths if (length, unrolls) in cells]
        solved = [cells[length, unrolls] >= SOLVED for length in scored]
        longest[unrolls] = [0, *scored][len(list(itertools.takewhile(bool, solved)))]
    return longest


def positions_per_unroll(longest: dict[int, int], trained_unrolls: int) -> float | None:
    """The slope up to the trained count, from no position at no unroll."""
    points = {0: 0} | {unrolls: length for unrolls, length in longest.items() if unrolls <= trained_unrolls}
    return linear_regression(list(points), list(points.values())).slope if len(points) > 2 else None
