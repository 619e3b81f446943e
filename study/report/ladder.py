"""The report's sections on the ladder: score against FLOPs, what the target costs, and the iso-FLOP profiles."""

from statistics import geometric_mean

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import VALIDATION_LOSS
from study.analysis.caveats import codes, learned
from study.analysis.costs import along_the_ladder, loss_by_size
from study.analysis.findings import Findings
from study.analysis.formats import number, plural
from study.analysis.results import Results
from study.analysis.scaling import Cost, Multiplier, curves_by_family
from study.report import style
from study.report.section import Section, Table
from study.report.sentences import bound_text, verdict_sentence

_TARGET = Line2D([], [], color="black", linestyle=":", label="target")


def _families(results: Results) -> list[str]:
    return list(results.space.arms)[: style.MOST_ARMS]


def _draw_family(axes: Axes, results: Results, family: str) -> None:
    rungs = along_the_ladder(results, family)
    look = style.look(results, family)
    flops = [amount for amount, _ in rungs]
    means = [row.estimate.mean for _, row in rungs]
    intervals = [row.estimate.interval or (row.estimate.mean,) * 2 for _, row in rungs]
    axes.plot(flops, means, **look)
    lows = [low for low, _ in intervals]
    highs = [high for _, high in intervals]
    axes.fill_between(flops, lows, highs, color=look["color"], alpha=0.13, linewidth=0)
    for amount, row in rungs:
        axes.plot([amount] * len(row.estimate.values), row.estimate.values, "_", color=look["color"], alpha=0.6)


def scores_by_budget(results: Results) -> Section | None:
    scored = [family for family in _families(results) if along_the_ladder(results, family)]
    if not results.space.ladder or not scored:
        return None
    if results.space.confirm.span:
        return _climbs(Findings(results), scored)
    figure, [axes] = style.panels(1, 3.6)
    for family in scored:
        _draw_family(axes, results, family)
    keys = [Line2D([], [], color="black", marker="_", linestyle="", label="one repeat")]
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
    if results.space.confirm.target is not None:
        note += " A repeat's cost is where its best score so far reaches the target, on straight lines in log FLOPs."
    findings = Findings(results)
    tables = [_cost_table(findings)] if findings.multipliers else []
    tables += [_score_table(results, scored), _verdict_table(findings)]
    return Section("ladder", "Score against training FLOPs", [note], figure, tables, leads=True)


def _climbs(findings: Findings, families: list[str]) -> Section:
    """A mean at one budget would be of the repeats that had failed below it, so each repeat is drawn by itself."""
    results = findings.results
    target = results.space.confirm.target or 0
    figure, plots = style.panels(len(families), 2.6, columns=4, sharex=True, sharey=True)
    curves = curves_by_family(results.study, results.trials)
    for axes, family in zip(plots, families, strict=True):
        color = style.look(results, family)["color"]
        for curve in curves[family]:
            flops, scores = zip(*sorted(point[:2] for point in curve), strict=True)
            axes.plot(flops, scores, ".-", color=color, alpha=0.35, linewidth=0.8, markersize=3)
        axes.axhline(target, color="black", linestyle=":", linewidth=1)
        if costs := findings.costs[family]:
            typical = geometric_mean(cost.flops for cost in costs)
            axes.axvline(typical, color="black", linewidth=1.2)
        axes.set(title=f"{style.label(family)}, {plural(len(costs), 'repeat')}")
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
    tables = [_cost_table(findings)] if findings.multipliers else []
    return Section("ladder", "Score against training FLOPs", [note], figure, tables, leads=True)


def _cost_text(costs: list[Cost]) -> str:
    outside = sum(cost.bound is not None for cost in costs)
    text = f"{geometric_mean(cost.flops for cost in costs):.1e}"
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
            _cost_text(findings.costs[row.family]),
            row.reference,
            _cost_text(findings.costs[row.reference]),
            _multiplier_text(row),
            row.finding,
            ", ".join(codes(findings.caveats_of(row))),
        ]
        for row in findings.multipliers
    ]
    header = ["family", "its FLOPs", "reference", "its FLOPs", "times cheaper [95%]", "finding", "caveats"]
    return Table(header, rows, f"The cost of reaching {findings.results.space.confirm.target:g}")


def _score_table(results: Results, families: list[str]) -> Table:
    rows = []
    for family in families:
        for flops, row in along_the_ladder(results, family):
            rows.append([family, f"{flops:.1e}", str(row), str(learned(results, row.arm) or "-")])
    header = ["family", "FLOPs", f"{results.metric} [95%]", "runs that learned [95%]"]
    return Table(header, rows, "The scores", folded=True)


def _verdict_table(findings: Findings) -> Table:
    comparisons = sorted(findings.comparisons, key=lambda comparison: comparison.share)
    rows = [
        [
            f"{each.share:g}",
            verdict_sentence(each.verdict),
            number(each.verdict.difference),
            ", ".join(codes(each.caveats)),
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
    return Section("profiles", "Loss against size at each budget", [note], figure)
