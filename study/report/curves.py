"""The report's section with the learning curves of the search and confirm trials."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from study.analysis.results import Results
from study.analysis.runs import Budgets
from study.record.entries import Trial
from study.record.standings import Standing
from study.report import style
from study.report.section import Section

_MOST_CURVES = 60
_SEARCH_COLOR = "#b0b0b0"
_END_MARKERS = {"pruned": "x", "diverged": "^"}


def _has_curves(results: Results, row: Standing) -> bool:
    return any(len(results.curves[trial.id]) > 1 for trial in row.search + row.confirm)


def _draw_curve(axes: Axes, results: Results, trial: Trial) -> list[float]:
    """Draws the trial's objective against its FLOPs, and returns the values that it drew."""
    metric = results.space.objective.metric
    evaluations = [point for point in results.curves[trial.id] if metric in point.metrics]
    if not evaluations:
        return []
    spent = [point.flops for point in evaluations]
    values = [point.metrics[metric] for point in evaluations]
    color = style.look(results, trial.arm)["color"] if trial.phase == "confirm" else _SEARCH_COLOR
    axes.plot(spent, values, ".-", color=color, linewidth=1, markersize=2)
    if trial.outcome in _END_MARKERS:
        axes.plot(spent[-1], values[-1], _END_MARKERS[trial.outcome], color="black", markersize=5, zorder=3)
    return values


def _end_key(outcome: str, label: str) -> Line2D:
    """The legend entry for the mark at the end of a curve whose trial had this outcome."""
    return Line2D([], [], color="black", marker=_END_MARKERS[outcome], linestyle="", label=label)


def section(results: Results) -> Section | None:
    """The section with a plot for each arm, of its trials' objective against their training FLOPs."""
    rows = [row for row in results.standings.values() if _has_curves(results, row)][: style.MOST_ARMS]
    if not rows:
        return None
    figure, plots = style.panels(len(rows), 1.9, columns=4, sharey=True)
    drawn = []
    for axes, row in zip(plots, rows, strict=True):
        for trial in [*row.search[-_MOST_CURVES:], *row.confirm[:_MOST_CURVES]]:
            drawn += _draw_curve(axes, results, trial)
        axes.set(title=style.label(row.arm), xlabel="training FLOPs", xlim=(0, None))
        axes.xaxis.set_major_formatter(style.short_numbers())
    lowest, highest = min(drawn, default=0), max(drawn, default=0)
    has_a_wide_range = lowest > 0 and highest > 20 * lowest
    if results.study.objective.measure.better == "lower" and has_a_wide_range:
        style.log_scale(plots[0], "y")
    figure.supylabel(results.space.objective.metric, fontsize="medium")

    budgets = Budgets.of(trial for row in rows for trial in row.search + row.confirm)
    note = f"The trials at the full budget, {budgets}."
    keys = [Line2D([], [], color=style.look(results, rows[0].arm)["color"], label="confirm trial, in its arm's color")]
    if any(row.search for row in rows):
        note += " A confirm trial trains a search's winner again, on a fresh seed."
        keys.append(Line2D([], [], color=_SEARCH_COLOR, label="search trial"))
    if any(row.count("pruned") for row in rows):
        keys.append(_end_key("pruned", "stopped early, as it was behind"))
    if any(row.count("diverged") for row in rows):
        keys.append(_end_key("diverged", "diverged after this"))
    style.legend(figure, results, [], *keys)
    return Section("curves", "Learning curves", [note], figure)
