"""The report's sections on the ladder: what the target costs, and score against FLOPs."""

from dataclasses import replace
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from study.analysis.comparisons import Comparisons
from study.analysis.costs import along_the_ladder
from study.analysis.formats import flops, plural
from study.analysis.results import Results
from study.analysis.scaling import Bound, curves_by_family
from study.report import evidence, style
from study.report.section import Section
from study.report.table import basis
from study.report.wording import range_text

_TARGET = Line2D([], [], color="black", linestyle=":", label="target")
_MEAN_COST = Line2D([], [], color="black", marker="o", linestyle="", label="geometric mean")
_COST_MARKS: dict[Bound, Line2D] = {
    None: Line2D([], [], color="black", marker="|", linestyle="", label="one repeat"),
    "at_least": Line2D([], [], color="black", marker=">", linestyle="", label="one that needs more"),
    "at_most": Line2D([], [], color="black", marker="<", linestyle="", label="one that needs less"),
}


def _families(results: Results) -> list[str]:
    return list(results.space.arms)[: style.MOST_ARMS]


def _draw_family(axes: Axes, results: Results, family: str) -> None:
    """Draws the family's mean score and its interval at each budget, with a mark for each independent run."""
    rungs = along_the_ladder(results, family)
    look = style.look(results, family)
    budgets = [budget for budget, _ in rungs]
    means = [row.estimate.mean for _, row in rungs]
    intervals = [row.estimate.interval or (row.estimate.mean,) * 2 for _, row in rungs]
    axes.plot(budgets, means, **look)
    lows = [low for low, _ in intervals]
    highs = [high for _, high in intervals]
    axes.fill_between(budgets, lows, highs, color=look["color"], alpha=0.13, linewidth=0)
    for budget, row in rungs:
        axes.plot([budget] * len(row.estimate.values), row.estimate.values, "_", color=look["color"], alpha=0.6)


def costs(results: Results) -> Section | None:
    """The section with each repeat's cost of reaching the target, and the means that the multipliers are ratios of."""
    families = [family for family in _families(results) if family in results.costs]
    if not families:
        return None
    figure, [axes] = style.panels(1, 0.3 + 0.4 * len(families))
    for y, family in enumerate(families):
        family_costs = results.costs[family]
        look = style.look(results, family)
        for cost in family_costs:
            axes.plot(
                cost.flops,
                y + 0.22,
                str(_COST_MARKS[cost.bound].get_marker()),
                color=look["color"],
                markersize=5,
                alpha=0.7,
            )
        mean_cost = geometric_mean(cost.flops for cost in family_costs)
        axes.plot(mean_cost, y - 0.08, **look)
        axes.annotate(flops(mean_cost), (mean_cost, y - 0.08), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(families)), map(style.label, families))
    least, most = axes.dataLim.intervalx
    target = results.space.confirm.target
    axes.set(
        ylim=(len(families) - 0.5, -0.5), xlim=(least / 1.2, most * 1.6), xlabel=f"training FLOPs to reach {target:g}"
    )
    style.log_scale(axes, "x")
    bounds = dict.fromkeys(cost.bound for family in families for cost in results.costs[family])
    style.legend(figure, results, [], _MEAN_COST, *(_COST_MARKS[bound] for bound in bounds))
    counts = [len(results.costs[family]) for family in families]
    note = (
        f"A repeat's cost is where its best {results.metric} so far reaches {target:g}, on a straight line in log "
        f"FLOPs between two budgets. From {range_text((min(counts), max(counts)))} repeats of each family."
    )
    tables = [evidence.costs_table(Comparisons(results))]
    return Section("costs", f"The cost of reaching {target:g}", [note], figure, tables, leads=True)


def scores_by_budget(results: Results) -> Section | None:
    """The section with each family's score against its training FLOPs, if the study has several budgets."""
    scored = [family for family in _families(results) if along_the_ladder(results, family)]
    if not any(len(along_the_ladder(results, family)) > 1 for family in scored):
        return None
    if not any(results.space.arms[family].budget.trains for family in scored):
        return None
    if results.space.confirm.span:
        return _climbs(results, scored)
    figure, [axes] = style.panels(1, 2.8)
    for family in scored:
        if results.space.arms[family].budget.trains:
            _draw_family(axes, results, family)
        else:
            _, untrained = along_the_ladder(results, family)[0]
            axes.axhline(untrained.estimate.mean, color=style.look(results, family)["color"])
    keys = [Line2D([], [], color="black", marker="_", linestyle="", label="one repeat"), style.BAND]
    shortcuts = [
        row.shortcut for family in scored for _, row in along_the_ladder(results, family) if row.shortcut is not None
    ]
    if shortcuts:
        axes.axhline(min(shortcuts, key=results.study.verdict_metric.cost), color=style.GREY, linestyle="--")
        keys.append(style.SHORTCUT)
    if results.space.confirm.target is not None:
        axes.axhline(results.space.confirm.target, color="black", linestyle=":", linewidth=1)
        keys.append(_TARGET)
    axes.set(xlabel="training FLOPs", ylabel=results.metric)
    style.log_scale(axes, "x")
    style.legend(figure, results, scored, *keys)

    rungs = [row for family in scored for _, row in along_the_ladder(results, family)]
    note = "Each family is trained anew at each budget, and searched anew if it has ranges. "
    note += basis((row.runs for row in rungs), rungs)
    at_other_budgets = sorted(
        (comparison for comparison in Comparisons(results).all if comparison.share != 1),
        key=lambda comparison: comparison.share,
    )
    tables = [
        evidence.scores_table(results, rungs, "The scores at each budget"),
        evidence.verdicts_table(results, at_other_budgets, "The comparisons at the other budgets"),
    ]
    folded = [replace(table, folded=True) for table in tables]
    return Section("ladder", "Score against training FLOPs", [note], figure, folded)


def _climbs(results: Results, families: list[str]) -> Section:
    """The section on score against FLOPs for a study whose repeats climb the ladder. Each repeat is its own line.

    A mean at one budget would mislead, because it would cover only the repeats that missed the target at lower budgets.
    """
    target = results.space.confirm.target or 0
    figure, plots = style.panels(len(families), 2.0, columns=4, sharex=True, sharey=True)
    curves = curves_by_family(results.study, results.trials)
    for axes, family in zip(plots, families, strict=True):
        color = style.look(results, family)["color"]
        for curve in curves[family]:
            budgets, scores = zip(*sorted((point.flops, point.score) for point in curve), strict=True)
            axes.plot(budgets, scores, ".-", color=color, alpha=0.35, linewidth=0.8, markersize=3)
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        if family_costs := results.costs.get(family, []):
            mean_cost = geometric_mean(cost.flops for cost in family_costs)
            axes.axvline(mean_cost, color="black", linewidth=1.2)
        axes.set(title=f"{style.label(family)}, {plural(len(family_costs), 'repeat')}")
    style.log_scale(plots[0], "x")
    plots[0].xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    figure.supylabel(results.metric, fontsize="medium")
    for axes in plots:
        axes.set_xlabel("training FLOPs")
    keys = [
        Line2D([], [], color=style.GREY, marker=".", label="one repeat"),
        Line2D([], [], color="black", label="geometric mean of the costs"),
    ]
    style.legend(figure, results, [], *keys, _TARGET)
    note = (
        "A repeat is searched and trained anew at each budget, from the ladder's lowest up, until it first reaches the "
        "target. If it does so at once, it goes down until it does not."
    )
    return Section("ladder", "Score against training FLOPs", [note], figure)
