"""Collatz in the report: accuracy by base and encoding."""

from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from search_spaces.spec.metrics import ACCURACY, on_test
from study.analysis.results import Results
from study.report import style
from study.report.section import Section
from study.report.table import Table, basis, summary_cell

_COLUMNS = {"all": on_test(ACCURACY), "even": on_test(ACCURACY, "even"), "odd": on_test(ACCURACY, "odd")}

Series = dict[str, dict[int, str]]
"""The arms by the name of their encoding, and then by base."""


def _series(results: Results) -> Series:
    """Groups the Collatz arms into one series for each encoding.

    If several arms share an encoding and a base, each series' name also gets the arm's name without its base.
    """
    places = {}  # each arm's encoding and base
    for arm, trial in results.winners("collatz").items():
        task = trial.config["task"]
        padding = "padded" if task["padded"] else "natural length"
        order = task["order"].replace("_", " significant ")
        places[arm] = (f"{padding}, {order}", task["base"])
    ambiguous = len(set(places.values())) < len(places)

    series: Series = defaultdict(dict)
    for arm, (encoding, base) in places.items():
        stem = arm.replace(f"-base_{base}", "").removeprefix(f"base_{base}")
        name = f"{stem}: {encoding}" if ambiguous else encoding
        series[name][base] = arm
    return series


def by_base(results: Results) -> Section | None:
    series = _series(results)
    bases = sorted({base for arms in series.values() for base in arms})
    if len(bases) < 2:
        return None
    note = "A smaller base makes longer numbers. An answer counts only if all its digits are right."
    figure = _figure(results, series, bases)
    return Section(
        "bases",
        "Accuracy by base",
        [f"{note} {basis(map(results.runs, results.winners('collatz')))}"],
        figure,
        [_table(results, series, bases)],
    )


def _figure(results: Results, series: Series, bases: list[int]) -> Figure:
    accuracies = results.summaries[on_test(ACCURACY)]
    figure, [axes] = style.panels(1, 3.4)
    keys = []
    for index, (name, arms) in enumerate(series.items()):
        look = style.nth_look(index)
        rows = [accuracies[arm] for arm in arms.values()]
        shift = 0.5 * (index + 0.5) / len(series)  # The series stand side by side at each base.
        places = [bases.index(base) + shift - 0.25 for base in arms]
        means = [row.estimate.mean for row in rows]
        axes.errorbar(places, means, style.error_bars(rows), linestyle="", elinewidth=0.7, **look)
        keys.append(Line2D([], [], label=name, linestyle="", **look))
    best_shortcut = max(row.shortcut or 0 for row in accuracies.values())
    axes.axhline(best_shortcut, color=style.GREY, linestyle="--")
    axes.set_xticks(range(len(bases)), map(str, bases))
    axes.set(xlabel="base", ylabel="test accuracy", ylim=(-0.03, 1.03))
    style.legend(figure, results, [], *keys, style.INTERVAL, style.SHORTCUT)
    return figure


def _table(results: Results, series: Series, bases: list[int]) -> Table:
    rows = []
    for base in bases:
        for name, arms in series.items():
            if base in arms:
                cells = [summary_cell(results, metric, arms[base]) for metric in _COLUMNS.values()]
                rows.append([str(base), name, *cells])
    return Table(["base", "encoding", *_COLUMNS], rows, "Test accuracy [95%] on all, even and odd integers")
