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
    """What makes a kind of task harder. `task` is the kind, and `unit` labels the axis, as in "hops"."""

    task: str
    unit: str
    variant: str = ""
    """The name of a task setting. Each of its values gets a plot of its own."""


def _draw(axes: Axes, results: Results, accuracies: Accuracies, trained: dict[str, int]) -> None:
    """Draws each arm's accuracy by difficulty. `trained` has the hardest difficulty that each arm was trained on.

    The difficulties are evenly spaced, whatever their values.
    """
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
    """The section with accuracy against difficulty. `name`, `title` and `note` are the section's."""
    by_variant = difficulty.accuracies(results, axis.task, axis.variant)
    # A single difficulty makes no curve.
    by_variant = {variant: by_level for variant, by_level in by_variant.items() if len(by_level) > 1}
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
    levels = [by_arm for by_level in by_variant.values() for by_arm in by_level.values()]
    shown = [by_arm[arm] for by_arm in levels for arm in arms if arm in by_arm]
    return Section(name, title, [f"{note} {basis((row.runs for row in shown), shown)}"], figure)


def against_unrolls(results: Results, axis: Axis, name: str, title: str, note: str) -> Section | None:
    """The section with a heat map for each looped arm, of its accuracy by difficulty and unroll count."""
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
