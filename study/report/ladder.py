"""The report's sections on the ladder: score against FLOPs, what the target costs, and the iso-FLOP profiles."""

from statistics import geometric_mean

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import VALIDATION_LOSS
from study.analysis.caveats import in_brief, learned
from study.analysis.costs import along_the_ladder, loss_by_size
from study.analysis.findings import Findings
from study.analysis.formats import flops, number, plural
from study.analysis.results import Results
from study.analysis.scaling import Bound, Cost, Multiplier, curves_by_family
from study.report import style
from study.report.section import Section, Table
from study.report.sentences import bound_text, verdict_sentence
from study.report.setting import EVERY_BUDGET, span_of

_TARGET = Line2D([], [], color="black", linestyle=":", label="target")
_TYPICAL_COST = Line2D([], [], color="black", marker="o", linestyle="", label="geometric mean")
_COST_MARKS: dict[Bound, Line2D] = {
    None: Line2D([], [], color="black", marker="|", linestyle="", label="one repeat"),
    "at_least": Line2D([], [], color="black", marker=">", linestyle="", label="one that needs more"),
    "at_most": Line2D([], [], color="black", marker="<", linestyle="", label="one that needs less"),
}


def _families(results: Results) -> list[str]:
    return list(results.space.arms)[: style.MOST_ARMS]


def _draw_family(axes: Axes, results: Results, family: str) -> None:
    rungs = along_the_ladder(results, family)
    look = style.look(results, family)
    amounts = [amount for amount, _ in rungs]
    means = [row.estimate.mean for _, row in rungs]
    intervals = [row.estimate.interval or (row.estimate.mean,) * 2 for _, row in rungs]
    axes.plot(amounts, means, **look)
    lows = [low for low, _ in intervals]
    highs = [high for _, high in intervals]
    axes.fill_between(amounts, lows, highs, color=look["color"], alpha=0.13, linewidth=0)
    for amount, row in rungs:
        axes.plot([amount] * len(row.estimate.values), row.estimate.values, "_", color=look["color"], alpha=0.6)


def costs(results: Results) -> Section | None:
    """It shows just the numbers that the multipliers are ratios of."""
    findings = Findings(results)
    families = [family for family in _families(results) if findings.costs.get(family)]
    if not families:
        return None
    figure, [axes] = style.panels(1, 0.5 + 0.5 * len(families))
    for y, family in enumerate(families):
        own = findings.costs[family]
        look = style.look(results, family)
        for cost in own:
            axes.plot(
                cost.flops,
                y + 0.22,
                str(_COST_MARKS[cost.bound].get_marker()),
                color=look["color"],
                markersize=5,
                alpha=0.7,
            )
        typical = geometric_mean(cost.flops for cost in own)
        axes.plot(typical, y - 0.08, **look)
        axes.annotate(flops(typical), (typical, y - 0.08), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(families)), map(style.label, families))
    least, most = axes.dataLim.intervalx
    target = results.space.confirm.target
    axes.set(
        ylim=(len(families) - 0.5, -0.5), xlim=(least / 1.2, most * 1.6), xlabel=f"training FLOPs to reach {target:g}"
    )
    style.log_scale(axes, "x")
    bounds = dict.fromkeys(cost.bound for family in families for cost in findings.costs[family])
    style.legend(figure, results, [], _TYPICAL_COST, *(_COST_MARKS[bound] for bound in bounds))
    note = (
        f"A repeat's cost is where its best {results.metric} so far reaches {target:g}, on a straight line "
        "in log FLOPs between two budgets. A multiplier is the ratio of two geometric means."
    )
    tables = [_cost_table(findings)] if findings.multipliers else []
    return Section(
        "costs", f"The cost of reaching {target:g}", [note], figure, tables, leads=True, budget=_budgets(findings)
    )


def _budgets(findings: Findings) -> str:
    results = findings.results
    spent = [trial.budget_flops for row in results.all_standings.values() for trial in row.scored]
    counts = [len(own) for own in findings.costs.values() if own] or [
        len(row.units) for row in results.standings.values()
    ]
    budgets = f"{flops(min(spent))} to {flops(max(spent))}"
    return f"At budgets from {budgets} training FLOPs, with {span_of(counts, 'repeat')} of each family."


def scores_by_budget(results: Results) -> Section | None:
    scored = [family for family in _families(results) if along_the_ladder(results, family)]
    if not results.space.ladder or not scored:
        return None
    if results.space.confirm.span:
        return _climbs(Findings(results), scored)
    figure, [axes] = style.panels(1, 3.6)
    for family in scored:
        _draw_family(axes, results, family)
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

    note = "Each family is trained anew at each budget, and searched anew if it has ranges. A band is a 95% interval."
    findings = Findings(results)
    tables = [_score_table(results, scored), _verdict_table(findings)]
    leads = not any(findings.costs.values())
    return Section(
        "ladder", "Score against training FLOPs", [note], figure, tables, leads=leads, budget=_budgets(findings)
    )


def _climbs(findings: Findings, families: list[str]) -> Section:
    """A mean at one budget would be of the repeats that had failed below it, so each repeat is drawn by itself."""
    results = findings.results
    target = results.space.confirm.target or 0
    figure, plots = style.panels(len(families), 2.6, columns=4, sharex=True, sharey=True)
    curves = curves_by_family(results.study, results.trials)
    for axes, family in zip(plots, families, strict=True):
        color = style.look(results, family)["color"]
        for curve in curves[family]:
            amounts, scores = zip(*sorted(point[:2] for point in curve), strict=True)
            axes.plot(amounts, scores, ".-", color=color, alpha=0.35, linewidth=0.8, markersize=3)
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        if own := findings.costs[family]:
            typical = geometric_mean(cost.flops for cost in own)
            axes.axvline(typical, color="black", linewidth=1.2)
        axes.set(title=f"{style.label(family)}, {plural(len(own), 'repeat')}")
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
        "A repeat is searched and trained anew at each budget, from the lowest up, until it first reaches the target. "
        "Its cost is where it crosses the target, on straight lines in log FLOPs."
    )
    return Section("ladder", "Score against training FLOPs", [note], figure, budget=_budgets(findings))


def _cost_text(costs: list[Cost]) -> str:
    outside = sum(cost.bound is not None for cost in costs)
    text = flops(geometric_mean(cost.flops for cost in costs))
    return f"{text} ({outside} of {len(costs)} outside the ladder)" if outside else text


def _multiplier_text(row: Multiplier) -> str:
    if row.multiplier is None:
        return "-"
    interval = f" [{row.low:.2f}, {row.high:.2f}]" if row.low is not None else ""
    return f"{bound_text(row.bound)}{row.multiplier:.2f}{interval}"


def _cost_table(findings: Findings) -> Table:
    rows = [
        [
            row.family,
            _multiplier_text(row),
            row.reference,
            row.finding,
            _cost_text(findings.costs[row.family]),
            _cost_text(findings.costs[row.reference]),
            in_brief(findings.caveats_of(row)),
        ]
        for row in findings.multipliers
    ]
    header = ["family", "times fewer FLOPs [95%]", "than", "finding", "its FLOPs", "the other's", "caveats"]
    return Table(header, rows, "The multipliers")


def _score_table(results: Results, families: list[str]) -> Table:
    rows = []
    for family in families:
        for amount, row in along_the_ladder(results, family):
            rows.append([family, flops(amount), str(row), str(learned(results, row.arm) or "-")])
    header = ["family", "FLOPs", f"{results.metric} [95%]", "runs that learned [95%]"]
    return Table(header, rows, "The scores", folded=True)


def _verdict_table(findings: Findings) -> Table:
    comparisons = sorted(findings.comparisons, key=lambda comparison: comparison.share)
    rows = [
        [
            f"{each.share:g}",
            verdict_sentence(each.verdict),
            number(each.verdict.difference),
            in_brief(each.caveats),
        ]
        for each in comparisons
    ]
    return Table(["share of the budget", "verdict", "difference", "caveats"], rows, "The verdicts", folded=True)


def profiles(results: Results) -> Section | None:
    by_family = {
        family: {share: loss_by_size(results, arm_name(family, share)) for share in results.shares}
        for family in _families(results)
    }
    by_family = {family: own for family, own in by_family.items() if any(len(sizes) > 1 for sizes in own.values())}
    if not results.space.ladder or not by_family:
        return None
    last = len(results.shares) - 1
    colors = {share: colormaps["viridis"](0.9 * (1 - place / last)) for place, share in enumerate(results.shares)}
    figure, plots = style.panels(len(by_family), 2.7, sharey=True, sharex=True)
    for axes, (family, by_share) in zip(plots, by_family.items(), strict=True):
        for share, losses in by_share.items():
            axes.plot(list(losses), list(losses.values()), "o-", color=colors[share], markersize=3, linewidth=1)
        axes.set(title=style.label(family), xlabel="parameters")
    style.log_scale(plots[0], "x")
    figure.supylabel(VALIDATION_LOSS, fontsize="medium")
    keys = [Line2D([], [], color=color, marker="o", label=f"{share:g} × budget") for share, color in colors.items()]
    style.legend(figure, results, [], *keys)
    note = (
        "Each point is the lowest validation loss of the search trials of that size that trained to the end. Their "
        "other settings differ, and a size with more trials has more chances, so read the curves as rough."
    )
    return Section("profiles", "Loss against size at each budget", [note], figure, budget=EVERY_BUDGET)
