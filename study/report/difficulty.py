"""The report's sections on accuracy by difficulty, and by difficulty and unroll count."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from search_spaces.spec.metrics import ACCURACY
from study.analysis import difficulty
from study.analysis.difficulty import Accuracies
from study.analysis.results import Results
from study.analysis.slices import main_measure
from study.report import style
from study.report.section import Section
from study.report.table import basis

_TRAINED = Patch(color=style.TRAINED_COLOR, label="trained range")


class Axis(NamedTuple):
    """A task's difficulty."""

    task: str
    unit: str
    variant: str = ""
    """The task's setting of which each value gets a plot."""


def _draw(axes: Axes, results: Results, accuracies: Accuracies, trained: dict[str, int]) -> None:
    """The difficulties are evenly spaced, whatever their values."""
    levels = sorted(accuracies)
    columns = [accuracies[level] for level in levels]
    for index, arm in enumerate(trained):
        points = {x: by_arm[arm] for x, by_arm in enumerate(columns) if arm in by_arm}
        style.dodged(axes, points, index, len(trained), style.look(results, arm))
    shortcuts = [max(row.shortcut or 0 for row in by_arm.values()) for by_arm in columns]
    axes.plot(shortcuts, "--_", color=style.GREY)
    trained_by_all = sum(level <= min(trained.values()) for level in levels)
    axes.axvspan(-0.5, trained_by_all - 0.5, color=style.TRAINED_COLOR, zorder=0)
    axes.set_xticks(range(len(levels)), map(str, levels))
    axes.set(xlim=(-0.5, len(levels) - 0.5), ylim=(-0.03, 1.03))


def accuracy(results: Results, axis: Axis, name: str, title: str, note: str) -> Section | None:
    by_variant = difficulty.accuracies(results, axis.task, axis.variant)
    by_variant = {variant: own for variant, own in by_variant.items() if len(own) > 1}  # one level makes no curve
    winners = results.winners(axis.task)
    arms = [row.arm for row in results.headline if row.arm in winners and row.arm in results.behind][: style.MOST_ARMS]
    if not by_variant or not arms or main_measure(results) != ACCURACY:
        return None
    trained = {arm: results.hardest_trained(arm) for arm in arms}
    figure, plots = style.panels(len(by_variant), 2.3, sharey=True)
    for axes, (variant, accuracies) in zip(plots, by_variant.items(), strict=True):
        _draw(axes, results, accuracies, trained)
        axes.set(title=variant, xlabel=axis.unit)
    figure.supylabel("test accuracy", fontsize="medium")
    style.legend(figure, results, arms, style.INTERVAL, style.SHORTCUT, _TRAINED)
    shown = [by_arm[arm] for own in by_variant.values() for by_arm in own.values() for arm in arms if arm in by_arm]
    return Section(name, title, [f"{note} {basis((row.runs for row in shown), shown)}"], figure)


def against_unrolls(results: Results, axis: Axis, name: str, title: str, note: str) -> Section | None:
    shown = list(difficulty.grids(results, axis.task, axis.variant).items())[: style.MOST_ARMS]
    if not shown or main_measure(results) != ACCURACY:
        return None
    figure, plots = style.panels(len(shown), 2.5)
    for axes, ((arm, variant), cells) in zip(plots, shown, strict=True):
        levels = sorted({level for level, _ in cells})
        unroll_counts = sorted({unrolls for _, unrolls in cells})
        grid = [[cells.get((level, unrolls), np.nan) for unrolls in unroll_counts] for level in levels]
        image = style.heat_map(axes, grid, levels, unroll_counts, (0, 1))
        axes.invert_yaxis()
        trained_rows = sum(level <= results.hardest_trained(arm) for level in levels)
        axes.axhline(trained_rows - 0.5, color="white", linestyle=":")
        label = f"{style.label(arm)} ({variant})" if variant else style.label(arm)
        axes.set(title=label, xlabel="unrolls at inference", ylabel=axis.unit)
    style.color_bar(figure, image, "mean test accuracy")
    reading = (
        "What lies above the dotted line was not trained. "
        "Metrics named best_unrolls use the count that did best on the validation split."
    )
    return Section(name, title, [f"{note} {reading} {basis(results.runs(arm) for (arm, _), _ in shown)}"], figure)
