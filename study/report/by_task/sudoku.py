"""Sudoku in the report: one grid as it is solved."""

from contextlib import suppress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from study.analysis.by_task.sudoku import Solving, solving
from study.analysis.formats import plural
from study.analysis.results import Results
from study.report import style
from study.report.section import Section
from tasks.errors import BadInput

_MOST_GRIDS = 8
_FILLS = {"given": "#d9d9d9", "right": "white", "wrong": "#f6b48f"}


def _draw(axes: Axes, found: Solving, grid: Tensor) -> None:
    """Draws one of the model's grids, with each cell colored as given, right or wrong."""
    size = round(len(grid) ** 0.5)
    for cell, (digit, given, right) in enumerate(zip(grid.tolist(), found.givens, found.solution, strict=True)):
        row, column = divmod(cell, size)
        if digit != right:
            fill = "wrong"
        elif given:
            fill = "given"
        else:
            fill = "right"
        axes.add_patch(Rectangle((column, row), 1, 1, facecolor=_FILLS[fill], edgecolor="#bbbbbb", linewidth=0.4))
        axes.text(column + 0.5, row + 0.54, str(digit), ha="center", va="center")
    axes.hlines(range(0, size + 1, found.box_rows), 0, size, color="black", linewidth=1, clip_on=False)
    axes.vlines(range(0, size + 1, size // found.box_rows), 0, size, color="black", linewidth=1, clip_on=False)
    axes.set(xlim=(0, size), ylim=(size, 0), aspect="equal")
    axes.axis("off")


def one_grid(results: Results) -> Section | None:
    """The section that shows the leading Sudoku arm's answer to one puzzle, unroll by unroll."""
    winners = results.winners("sudoku")
    trial = next((winners[row.arm] for row in results.headline if row.arm in winners), None)
    if trial is None:
        return None
    with suppress(BadInput, OSError):  # Its checkpoint may not have been kept.
        return _section(results, trial.id, solving(results, trial))
    return None


def _section(results: Results, trial: str, found: Solving) -> Section:
    shown = np.unique(np.linspace(1, len(found.grids), _MOST_GRIDS).round().astype(int))
    figure, plots = style.panels(len(shown), 2.3, columns=4)
    for axes, unrolls in zip(plots, shown, strict=True):
        _draw(axes, found, found.grids[unrolls - 1])
        axes.set_title(f"after {plural(unrolls, 'unroll')}")
    keys = [Patch(facecolor=fill, edgecolor=style.GREY, label=name) for name, fill in _FILLS.items()]
    style.legend(figure, results, [], *keys)
    note = (
        f"The answers of {trial}, the winner of the leading arm. Of the first test puzzles, this is the one that it "
        "solves last, or the very first if it solves none."
    )
    return Section("grid", "One grid, unroll by unroll", [note], figure)
