"""The report's sections on the ladder: score against FLOPs, what the target costs, and the iso-FLOP profiles."""

from collections import defaultdict
from statistics import fmean, geometric_mean

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.metrics import VALIDATION_LOSS
from study.analysis.caveats import codes, learned
from study.analysis.findings import Findings
from study.analysis.formats import number
from study.analysis.results import Results, Summary
from study.analysis.scaling import Cost, Multiplier
from study.report import style
from study.report.section import Section, Table

_TARGET = Line2D([], [], color="black", linestyle=":", label="target")


def _families(results: Results) -> list[str]:
    return list(results.space.arms)[: style.MOST_ARMS]


def _rungs(results: Results, family: str) -> list[tuple[float, Summary]]:
    """The family's FLOPs and score at each budget that has a score."""
    rungs = []
    for share in results.shares:
        arm = arm_name(family, share)
        summary = results.summary(arm, results.metric)
        if summary:
            rungs.append((fmean(trial.budget_flops for trial in results.all_standings[arm].scored), summary))
    return rungs


def _draw_family(axes: Axes, results: Results, family: str) -> None:
    rungs = _rungs(results, family)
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
    scored = [family for family in _families(results) if _rungs(results, family)]
    if not results.space.ladder or not scored:
        return None
    figure, [axes] = style.panels(1, 3.6)
    for family in scored:
        _draw_family(axes, results, family)
    keys = [Line2D([], [], color="black", marker="_", linestyle="", label="one repeat")]
    shortcuts = [row.shortcut for family in scored for _, row in _rungs(results, family) if row.shortcut is not None]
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


def _cost_text(costs: list[Cost]) -> str:
    outside = sum(cost.bound is not None for cost in costs)
    text = f"{geometric_mean(cost.flops for cost in costs):.1e}"
    return f"{text} ({outside} of {len(costs)} outside the ladder)" if outside else text


def _multiplier_text(row: Multiplier) -> str:
    if row.multiplier is None:
        return "-"
    bound = {"at_least": "at least ", "at_most": "at most ", "unknown": "⚠ roughly ", None: ""}[row.bound]
    interval = f" [{row.low:.2f}, {row.high:.2f}]" if row.low is not None else ""
    return f"{bound}{row.multiplier:.2f}{interval}"


def _cost_table(findings: Findings) -> Table:
    rows = [
        [
            row.family,
            _cost_text(findings.costs[row.family]),
            row.reference,
            _cost_text(findings.costs[row.reference]),
            _multiplier_text(row),
            row.finding,
        ]
        for row in findings.multipliers
    ]
    header = ["family", "its FLOPs", "reference", "its FLOPs", "times cheaper [95%]", "finding"]
    return Table(header, rows, f"The cost of reaching {findings.results.space.confirm.target:g}")


def _score_table(results: Results, families: list[str]) -> Table:
    rows = []
    for family in families:
        for flops, row in _rungs(results, family):
            rows.append([family, f"{flops:.1e}", str(row), str(learned(results, row.arm) or "-")])
    header = ["family", "FLOPs", f"{results.metric} [95%]", "runs that learned [95%]"]
    return Table(header, rows, "The scores", folded=True)


def _verdict_table(findings: Findings) -> Table:
    comparisons = sorted(findings.comparisons, key=lambda comparison: comparison.share)
    rows = [
        [f"{each.share:g}", str(each.verdict), number(each.verdict.difference), ", ".join(codes(each.caveats))]
        for each in comparisons
    ]
    return Table(["share of the budget", "verdict", "difference", "caveats"], rows, "The verdicts", folded=True)


def _profile(results: Results, arm: str) -> dict[int, float]:
    """The lowest final validation loss at each size, among the trials that trained to the end."""
    standing = results.all_standings[arm]
    losses = defaultdict(list)
    for trial in standing.search or standing.confirm:
        if trial.outcome == "completed":
            losses[trial.parameters].append(results.curve(trial, VALIDATION_LOSS)[-1][1])
    return {size: min(losses[size]) for size in sorted(losses)}


def profiles(results: Results) -> Section | None:
    by_family = {
        family: {share: _profile(results, arm_name(family, share)) for share in results.shares}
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
