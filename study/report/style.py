"""What the figures share."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from study.analysis.results import Results, Summary
from study.tracking.views import nth_color

_MARKERS = "osD^vP<X>"
GREY = "#777777"
TRAINED_COLOR = "#e3eef7"
PAGE_INCHES = 9.0
PHONE_INCHES = 4.0
MOST_ARMS = 30
_CHARACTERS_AN_INCH = 12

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
SHORTCUT = Line2D([], [], color=GREY, linestyle="--", label="best shortcut")
SCORE_KEYS = (
    Line2D([], [], color="black", marker="o", label="mean and 95% interval"),
    Line2D([], [], color="black", marker="|", linestyle="", label="one seed, or one search of several"),
)


def look(results: Results, arm: str) -> dict[str, Any]:
    return nth_look(list(results.space.arms).index(arm))


def nth_look(index: int) -> dict[str, Any]:
    return {"color": nth_color(index), "marker": _MARKERS[index % len(_MARKERS)]}


def label(name: str) -> str:
    return name if len(name) <= 32 else f"{name[:15]}…{name[-16:]}"


def settings_for(inches: float) -> dict[Any, Any]:
    """Those of figures that are this wide."""
    return _SETTINGS | {"figure.figsize": (inches, inches)}


def panels(count: int, height: float, columns: int = 3, **sharing: bool) -> tuple[Figure, list[Axes]]:
    """A figure of the page's width with this many plots, each `height` inches high. A phone stacks them."""
    width = rcParams["figure.figsize"][0]
    columns = max(1, int(columns * width / PAGE_INCHES))
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = Figure((width, rows * height + 0.4), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for spare in grid[count:]:
        spare.set_visible(False)
    return figure, grid[:count]


def legend(figure: Figure, results: Results, arms: Sequence[str], *more: Any) -> None:
    handles = [Line2D([], [], label=label(arm), **look(results, arm)) for arm in arms]
    handles.extend(more)
    labels = [str(handle.get_label()) for handle in handles]
    column_width = max(map(len, labels)) + 8  # in characters
    columns = max(1, min(len(handles), int(_CHARACTERS_AN_INCH * figure.get_figwidth()) // column_width))
    further_rows = math.ceil(len(handles) / columns) - 1
    figure.set_figheight(figure.get_figheight() + 0.2 * further_rows)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def shortcut_key(results: Results) -> list[Line2D]:
    """For a figure of the metric that verdicts rest on, which may have no shortcut."""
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
    """One of `count` lines of means with intervals, moved a little so that they do not hide each other."""
    shifted = np.array(list(rows)) + 0.3 * (index + 0.5) / count - 0.15
    means = [row.estimate.mean for row in rows.values()]
    axes.errorbar(shifted, means, error_bars(list(rows.values())), markersize=4, elinewidth=0.7, **look)


def band(axes: Axes, seeds: Sequence[Sequence[tuple[float, float]]], **look: Any) -> None:
    """The mean of the seeds' curves, and a band from the lowest to the highest. It ends with the shortest."""
    points = np.array(list(zip(*seeds, strict=False)))  # [evaluations, seeds, 2]
    if len(points) == 0:
        return
    steps = points[:, :, 0].mean(1)  # [evaluations]
    values = points[:, :, 1]  # [evaluations, seeds]
    axes.plot(steps, values.mean(1), markersize=3, **look)
    axes.fill_between(steps, values.min(1), values.max(1), color=look["color"], alpha=0.15, linewidth=0)


def log_scale(axes: Axes, axis: str) -> None:
    """With plain numbers as ticks, as the usual ones need math text."""
    axes.set(**{f"{axis}scale": "log"})
    ticks = axes.xaxis if axis == "x" else axes.yaxis
    low, high = ticks.get_view_interval()
    ticks.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    ticks.set_major_formatter(FuncFormatter(lambda value, _: re.sub(r"e\+?(-?)0?", r"e\1", f"{value:g}")))
    ticks.set_minor_formatter(NullFormatter())


def heat_map(
    axes: Axes,
    grid: Any,
    rows: Sequence[Any],
    columns: Sequence[Any],
    limits: tuple[float, float],
    numbers: bool = False,
) -> Any:
    """With the first row at the top. Returns the image, for a color bar."""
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
        axes.text(x, y, text, ha="center", va="center", color=color, fontsize=8)
