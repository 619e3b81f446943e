"""The report's sections on the confirm phase: the arms' scores, their cost, and the published figures."""

import re

from matplotlib.axes import Axes

from study.analysis import style
from study.analysis.answer import listed
from study.analysis.results import Results, Summary
from study.analysis.section import Section, Table
from study.record.standings import brief, chosen

_SAME_SIZE = 0.05


def shortcut_text(row: Summary) -> str:
    if row.shortcut is None:
        return "-"
    return f"{row.shortcut:.3f} {row.shortcut_name}" + ("" if row.clears_shortcut else " ⚠ not cleared")


def draw_scores(axes: Axes, results: Results) -> None:
    rows = results.headline[: style.MOST_ARMS]
    for y, row in enumerate(rows):
        look, values = style.look(results, row.arm), row.estimate.values
        axes.errorbar(row.estimate.mean, y, xerr=style.error_bars([row]), capsize=3, **look)
        axes.plot(values, [y + 0.26] * len(values), "|", color=look["color"], markersize=7)
        if row.shortcut is not None:
            axes.plot([row.shortcut] * 2, [y - 0.5, y + 0.5], "--", color=style.GREY)
    axes.set_yticks(range(len(rows)), [style.label(row.arm) for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=results.metric)
    if rows[0].estimate.limits == (0, 1):
        axes.set_xlim(-0.02, 1.02)


def scores(results: Results) -> Section | None:
    if not results.headline:
        return None
    figure, [axes] = style.panels(1, 0.7 + 0.42 * len(results.headline[: style.MOST_ARMS]))
    draw_scores(axes, results)
    style.legend(figure, results, [], *style.SCORE_KEYS, *style.shortcut_key(results))

    verdicts = {verdict.arm: str(verdict) for verdict in results.verdicts}
    table = [
        [row.arm, str(row), str(len(row.estimate.values)), shortcut_text(row), verdicts.get(row.arm, "-")]
        for row in results.headline
    ]
    against = f"the baseline, {results.space.confirm.baseline}" if results.space.confirm.baseline else "the leader"
    method = (
        "Each arm's winner was picked on the validation split, trained again on fresh seeds, and scored on the test "
        f"split. Each is compared with {against}, by Welch's test with Holm's correction, at the 5% level. "
        "An interval is never narrower than the test set's own sampling error."
    )
    header = ["arm", f"{results.metric} [95%]", "seeds", "best shortcut", "verdict"]
    return Section("arms", "The arms", [method], figure, [Table(header, table)])


def cost(results: Results) -> Section | None:
    if not results.headline:
        return None
    rows = results.headline[: style.MOST_ARMS]
    figure, plots = style.panels(2, 2.9, sharey=True)
    for axes, quantity, name in zip(
        plots, ("parameters", "budget_flops"), ("parameters", "training FLOPs"), strict=True
    ):
        values = [getattr(results.standings[row.arm].scored[0], quantity) for row in rows]
        for row, value in zip(rows, values, strict=True):
            axes.errorbar(value, row.estimate.mean, style.error_bars([row]), capsize=3, **style.look(results, row.arm))
        for shortcut in {row.shortcut for row in rows if row.shortcut is not None}:
            axes.axhline(shortcut, color=style.GREY, linestyle="--")
        axes.set(xlim=(min(values) / 2.6, max(values) * 2.6), xlabel=name)
        style.log_scale(axes, "x")
    plots[0].set_ylabel(results.metric)
    style.legend(figure, results, [row.arm for row in rows], *style.shortcut_key(results))
    table = []
    for row in results.headline:
        trial = results.standings[row.arm].scored[0]
        counts = [
            f"{trial.parameters:,}",
            f"{trial.steps:,}",
            f"{trial.flops:.2e}",
            f"{trial.optimizer_flops:.1e}",
        ]
        table.append(
            [
                row.arm,
                *counts,
                f"{trial.seconds:.0f}",
                brief(chosen(trial, results.space.arms[row.arm])) or "-",
            ]
        )
    header = ["arm", "parameters", "steps", "FLOPs", "optimizer's FLOPs", "seconds", "winning settings"]
    note = "The figures are those of one confirm trial. The optimizer's own products are outside the budget."
    return Section("cost", "Score against size and compute", [note], figure, [Table(header, table)])


def published(results: Results) -> Section | None:
    sizes, rows, other_size = [], [], []
    for arm, settings in results.space.arms.items():
        source, trial = settings.published, results.standings[arm].example
        if source is None or trial is None:
            continue
        pairs = [(trial.parameters, source.parameters, ","), (trial.budget_flops, source.flops, ".2e")]
        sizes.append([arm, *(format(value, form) if value else "-" for *values, form in pairs for value in values)])
        if any(theirs and abs(ours / theirs - 1) > _SAME_SIZE for ours, theirs, _ in pairs):
            other_size.append(arm)
        for metric, value in source.scores.items():
            row = results.summaries.get(metric, {}).get(arm)
            rows.append([metric, arm, f"{value:.3f}", str(row or "-"), shortcut_text(row) if row else "-"])
    if not sizes:
        return None
    note = "The parameters and FLOPs are within 5% of the published ones."
    if any(row[2] == row[4] == "-" for row in sizes):
        note = "The space gives no published sizes. Unless this is its paper scale, the models and tasks differ."
    elif other_size:
        which = "every arm" if len(other_size) == len(sizes) else listed(other_size)
        note = (
            f"The sizes differ: the parameters or FLOPs of {which} are not the published ones. "
            "A score that differs here neither confirms nor refutes the source."
        )
    tables = [
        Table(
            ["arm", "published", "ours [95%]", "best shortcut here"],
            [r[1:] for r in rows if r[0] == metric],
            metric,
        )
        for metric in dict.fromkeys(row[0] for row in rows)
    ]
    tables.append(Table(["arm", "parameters", "published", "FLOPs", "published"], sizes, "Sizes"))
    return Section("published", "Beside the published figures", [note], tables=tables)


def every_metric(results: Results) -> Section | None:
    tables = []
    for arm in (row.arm for row in results.headline):
        rows = [
            by_arm[arm]
            for metric, by_arm in results.summaries.items()
            if arm in by_arm and not re.search(r"unrolls_|^test/probe\.", metric)
        ]
        cells = [[row.metric, str(row), shortcut_text(row)] for row in rows]
        tables.append(Table(["metric", "mean [95%]", "best shortcut"], cells, arm, folded=True))
    note = f"These have intervals but no verdict: that rests on {results.metric} alone. summary.csv has them all."
    return Section("metrics", "Every test metric", [note], tables=tables) if tables else None
