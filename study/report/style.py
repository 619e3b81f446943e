"""The style and the drawing helpers that all figures share.

Each figure is drawn twice: at the width of the page, and at the width of a paper's column. In a column, a figure with
many plots is split into several images, called sheets.
"""

import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from study.analysis.results import Results
from study.analysis.runs import Summary
from study.tracking.views import nth_color

_MARKERS = "osD^vP<X>"
GREY = "#777777"
TRAINED_COLOR = "#e3eef7"
PAGE_INCHES = 9.0
COLUMN_INCHES = 3.25
"""The width of a column in a two-column paper. The page also shows figures of this width on a phone."""
_PLOTS_ON_A_SHEET = 8
_COLUMN_HEIGHT_SCALE = 0.62  # a plot's height in a column, as a share of its height on the page
_MOST_INCHES_HIGH = 5.5  # The height limit of a sheet's plots. It leaves room on a page for the legend and caption.
MOST_ARMS = 30

_SETTINGS: dict[Any, Any] = {
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "text.parse_math": False,  # an arm's name may hold a $
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "study",
    "pdf.fonttype": 42,
}
_IN_A_COLUMN = {
    "font.size": 7.2,
    "axes.titlesize": 7.2,
    "lines.markersize": 4,
    "lines.linewidth": 1.1,
    "legend.columnspacing": 1,
}
_SHEET: ContextVar[int] = ContextVar("sheet", default=0)

INTERVAL = Line2D([], [], color="black", marker="|", markersize=10, linestyle="", label="95% interval")
BAND = Patch(color=GREY, alpha=0.2, linewidth=0, label="95% interval")
SEEDS_BAND = Patch(color=GREY, alpha=0.2, linewidth=0, label="lowest to highest seed")
SHORTCUT = Line2D([], [], color=GREY, linestyle="--", label="best shortcut")
SCORE_KEYS = (
    Line2D([], [], color="black", marker="o", label="mean and 95% interval"),
    Line2D([], [], color="black", marker="|", linestyle="", label="one seed, or one search of several"),
)


def look(results: Results, arm: str) -> dict[str, Any]:
    """The color and marker of a family, as keyword arguments for matplotlib. They are the same in every figure."""
    return nth_look(list(results.space.arms).index(arm))


def nth_look(index: int) -> dict[str, Any]:
    """The color and marker of the series with this index, as keyword arguments for matplotlib."""
    return {"color": nth_color(index), "marker": _MARKERS[index % len(_MARKERS)]}


def label(name: str) -> str:
    """The name, shortened in the middle if it is too long for a figure."""
    return name if len(name) <= 32 else f"{name[:15]}…{name[-16:]}"


@contextmanager
def drawing(inches: float, sheet: int = 0) -> Iterator[None]:
    """Applies the report's style, and makes `panels` create figures that are `inches` wide.

    If a figure is split into sheets, only the sheet with the index `sheet` is drawn.
    """
    settings = _SETTINGS | {"figure.figsize": (inches, inches)} | (_IN_A_COLUMN if inches < PAGE_INCHES else {})
    token = _SHEET.set(sheet)
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        # The browser draws the page's text with its own fonts, so a glyph that matplotlib lacks does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        try:
            yield
        finally:
            _SHEET.reset(token)


class Sheet(Figure):
    """A figure that may hold only some of the plots that were asked for."""

    sheets = 1
    """The number of sheets that all the plots take."""


def small() -> float:
    """A font size for marks in a plot."""
    return float(min(8, rcParams["font.size"]))


def _characters_per_inch() -> float:
    return float(114 / rcParams["font.size"])


def _column_layout(count: int, page_height: float, share_a_column: bool) -> tuple[int, float, int]:
    """For `count` plots in a paper's column: the plots in a row, the height of each, and the plots on a sheet."""
    columns = 2 if share_a_column and count > 2 else 1
    scaled = page_height * _COLUMN_HEIGHT_SCALE
    height = min(page_height, max(1.35, scaled)) if count > 1 else 0.3 + scaled
    height = min(height, 1.6 if columns == 2 else _MOST_INCHES_HIGH)
    rows = max(1, int(_MOST_INCHES_HIGH / height))
    return columns, height, min(_PLOTS_ON_A_SHEET, columns * rows)


def panels(
    count: int, height: float, columns: int = 3, share_a_column: bool = True, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure and `count` plots. On the page, each plot is `height` inches high, and a row has up to `columns`.

    `share_a_column` lets two plots stand side by side in a paper's column. The plots that belong to another sheet are
    returned too, so that the caller can draw on all of them, but they are not part of the figure.
    """
    width = rcParams["figure.figsize"][0]
    shown = range(count)
    sheets = 1
    if width < PAGE_INCHES:
        columns, height, per_sheet = _column_layout(count, height, share_a_column)
        sheets = math.ceil(count / per_sheet)
        first = per_sheet * _SHEET.get()
        # Sections are made together, so this figure may have fewer sheets than the one being drawn.
        shown = shown[first : first + per_sheet] or shown[:per_sheet]
    rows = math.ceil(len(shown) / columns)
    columns = math.ceil(len(shown) / rows)
    figure = Sheet((width, rows * height + 0.4), layout="constrained")
    figure.sheets = sheets
    grid = figure.add_gridspec(rows, columns)
    discarded = Figure()
    plots: list[Axes] = []
    for number in range(count):
        sharing = {name: plots[0] for name, shares in (("sharex", sharex), ("sharey", sharey)) if shares and plots}
        if number not in shown:
            plots.append(discarded.add_subplot(**sharing))
            continue
        plots.append(figure.add_subplot(grid[shown.index(number)], **sharing))
        starts_a_row = shown.index(number) % columns == 0
        plots[-1].tick_params(labelleft=starts_a_row or not sharey)
    return figure, plots


def fit_text(figure: Figure) -> None:
    """Wraps the titles and axis labels that are wider than their plot, and rotates tick labels that would overlap."""
    for axes in figure.axes:
        spec = axes.get_subplotspec()
        columns = spec.get_geometry()[1] if spec else 1
        inches = (figure.get_figwidth() - 0.7) / columns
        for text in (axes.title, axes.xaxis.label):
            lines = (textwrap.fill(line, int(inches * _characters_per_inch())) for line in text.get_text().split("\n"))
            text.set_text("\n".join(lines))
        low, high = sorted(axes.get_xlim())
        ticks = [tick for tick in axes.get_xticklabels() if low <= tick.get_position()[0] <= high]
        tick_characters = sum(len(tick.get_text()) + 1 for tick in ticks)
        if spec and tick_characters > inches * _characters_per_inch():
            axes.tick_params(axis="x", labelrotation=90)


def color_bar(figure: Figure, image: Any, label: str) -> None:
    """Adds a color bar for the image's scale above the plots."""
    scale = ScalarMappable(image.norm, image.cmap)
    figure.colorbar(
        scale, ax=figure.axes, label=label, location="top", shrink=min(1.0, 3 / figure.get_figwidth()), aspect=30
    )
    figure.set_figheight(figure.get_figheight() + 0.5)


def legend(figure: Figure, results: Results, arms: Sequence[str], *more: Any) -> None:
    """Adds a legend below the plots, with an entry for each of the `arms` and then the handles in `more`."""
    handles = [Line2D([], [], label=label(arm), **look(results, arm)) for arm in arms]
    legend_of(figure, [*handles, *more])


def legend_of(figure: Figure, handles: Sequence[Any]) -> None:
    """Adds a legend of these handles below the plots, and makes the figure taller if it takes several rows."""
    labels = [str(handle.get_label()) for handle in handles]
    column_width = max(map(len, labels)) + 6  # in characters
    columns = max(1, min(len(handles), int(1.1 * _characters_per_inch() * figure.get_figwidth()) // column_width))
    further_rows = math.ceil(len(handles) / columns) - 1
    figure.set_figheight(figure.get_figheight() + rcParams["font.size"] / 48 * further_rows)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def shortcut_key(results: Results) -> list[Line2D]:
    """The legend entry for the best shortcut, or no entry if the verdict's metric has no shortcut."""
    has_shortcut = any(row.shortcut is not None for row in results.headline)
    return [SHORTCUT] if has_shortcut else []


def error_bars(rows: Sequence[Summary]) -> list[list[float]]:
    """The distances from each mean to its interval's ends, as `errorbar` takes them."""
    below = []
    above = []
    for row in rows:
        mean = row.estimate.mean
        low, high = row.estimate.interval or (mean, mean)
        below.append(max(0.0, mean - low))
        above.append(max(0.0, high - mean))
    return [below, above]


def dodged(axes: Axes, rows: Mapping[int, Summary], index: int, count: int, look: Mapping[str, Any]) -> None:
    """Draws line number `index` of `count`, with error bars. `rows` has the summary at each x.

    Each line is shifted a little along x, so that the lines' error bars do not hide each other.
    """
    shifted = np.array(list(rows)) + 0.3 * (index + 0.5) / count - 0.15
    means = [row.estimate.mean for row in rows.values()]
    axes.errorbar(shifted, means, error_bars(list(rows.values())), markersize=4, elinewidth=0.7, **look)


def band(axes: Axes, seeds: Sequence[Sequence[tuple[float, float]]], **look: Any) -> None:
    """Draws the mean of the seeds' (step, value) curves, in a band from the lowest to the highest.

    The line ends where the shortest curve does.
    """
    points = np.array(list(zip(*seeds, strict=False)))  # [evaluations, seeds, 2]
    if len(points) == 0:
        return
    steps = points[:, :, 0].mean(1)  # [evaluations]
    values = points[:, :, 1]  # [evaluations, seeds]
    axes.plot(steps, values.mean(1), markersize=3, **look)
    axes.fill_between(steps, values.min(1), values.max(1), color=look["color"], alpha=0.15, linewidth=0)


def short_numbers() -> FuncFormatter:
    """A formatter that gives each tick its own exponent, as in 2e10. A shared one would overlap the axis label."""
    return FuncFormatter(lambda value, _: re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.3g}"))


def log_scale(axes: Axes, axis: str) -> None:
    """Makes the "x" or "y" axis logarithmic, with plain tick labels, because the default ones need math text."""
    axes.set(**{f"{axis}scale": "log"})
    ticks = axes.xaxis if axis == "x" else axes.yaxis
    low, high = ticks.get_view_interval()
    ticks.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    ticks.set_major_formatter(short_numbers())
    ticks.set_minor_formatter(NullFormatter())


def heat_map(
    axes: Axes,
    grid: Any,
    rows: Sequence[Any],
    columns: Sequence[Any],
    limits: tuple[float, float],
    numbers: bool = False,
) -> Any:
    """Draws `grid` with its first row at the top, and returns the image for a color bar.

    `rows` and `columns` are the tick labels, and `limits` the ends of the color scale. `numbers` writes each cell's
    value.
    """
    image = axes.imshow(grid, vmin=limits[0], vmax=limits[1], cmap="cividis", aspect="auto", interpolation="none")
    every = 1 + len(columns) // 10
    axes.set_xticks(range(0, len(columns), every), map(str, columns[::every]))
    axes.set_yticks(range(len(rows)), map(str, rows))
    axes.grid(False)
    if numbers:
        _write_numbers(axes, grid, middle=sum(limits) / 2)
    return image


def _write_numbers(axes: Axes, grid: Any, middle: float) -> None:
    for (y, x), value in np.ndenumerate(grid):
        text = "" if np.isnan(value) else f"{value:.2f}"
        color = "white" if value < middle else "black"
        axes.text(x, y, text, ha="center", va="center", color=color, fontsize=small())
