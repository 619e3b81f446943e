"""Pointer chasing in the report: accuracy by hop count, and by hop count and unroll count."""

import re
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from study.analysis import style
from study.analysis.results import Results, Summary
from study.analysis.section import Section, Table

_TRAINED = Patch(color="#e3eef7", label="trained hop counts")
_BY_HOPS = re.compile(r"test/(?P<mapping>[a-z]+)_hops_(?P<hops>\d+)/accuracy")
_BY_UNROLLS = re.compile(r"test/(?P<mapping>[a-z]+)_hops_(?P<hops>\d+)\.unrolls_(?P<unrolls>\d+)/accuracy")

Accuracies = dict[int, dict[str, Summary]]
"""On one mapping: by hop count, and then by arm."""


def _trained_hops(results: Results, arm: str) -> int:
    trial = results.standings[arm].scored[0]
    return trial.hardest or results.config(trial).trained.hardest


def _draw_by_hops(axes: Axes, results: Results, accuracies: Accuracies, trained_hops: dict[str, int]) -> None:
    """The hop counts are evenly spaced, whatever their values."""
    hop_counts = sorted(accuracies)
    columns = [accuracies[hops] for hops in hop_counts]
    for index, arm in enumerate(trained_hops):
        points = {x: by_arm[arm] for x, by_arm in enumerate(columns) if arm in by_arm}
        style.dodged(axes, points, index, len(trained_hops), style.look(results, arm))
    shortcuts = [max(row.shortcut or 0 for row in by_arm.values()) for by_arm in columns]
    axes.plot(shortcuts, "--_", color=style.GREY)
    trained_by_all = sum(hops <= min(trained_hops.values()) for hops in hop_counts)
    axes.axvspan(-0.5, trained_by_all - 0.5, color=_TRAINED.get_facecolor(), zorder=0)
    axes.set_xticks(range(len(hop_counts)), map(str, hop_counts))
    axes.set(xlabel="hops", xlim=(-0.5, len(hop_counts) - 0.5), ylim=(-0.03, 1.03))


def by_hops(results: Results) -> Section | None:
    by_mapping: dict[str, Accuracies] = defaultdict(dict)
    for metric, by_arm in results.summaries.items():
        if match := _BY_HOPS.fullmatch(metric):
            by_mapping[match["mapping"]][int(match["hops"])] = by_arm
    winners = results.winners("pointer")
    arms = [row.arm for row in results.headline if row.arm in winners][: style.MOST_ARMS]
    if not by_mapping or not arms:
        return None
    trained_hops = {arm: _trained_hops(results, arm) for arm in arms}
    figure, plots = style.panels(len(by_mapping), 3.2, sharey=True)
    for axes, (mapping, accuracies) in zip(plots, by_mapping.items(), strict=True):
        _draw_by_hops(axes, results, accuracies, trained_hops)
        axes.set_title(f"mapping: {mapping}")
    plots[0].set_ylabel("test accuracy")
    style.legend(figure, results, arms, style.SHORTCUT, _TRAINED)
    note = (
        "A random function soon falls into a short cycle, so stopping early is often right by luck: a score on it "
        "shows extrapolation only above the dashed line. One cycle through all states allows no such luck, "
        "unless two hop counts agree modulo the number of states."
    )
    table = _extrapolation_table(by_mapping, trained_hops)
    return Section("slices", "Accuracy by hop count", [note], figure, [table] if table.rows else [])


def _extrapolation_table(by_mapping: dict[str, Accuracies], trained_hops: dict[str, int]) -> Table:
    rows = []
    for mapping, accuracies in by_mapping.items():
        for hops, by_arm in sorted(accuracies.items()):
            untrained = [by_arm[arm] for arm, hardest in trained_hops.items() if arm in by_arm and hops > hardest]
            if not untrained:
                continue
            best = max(untrained, key=lambda row: row.shortcut or 0)
            shortcut = f"{best.shortcut or 0:.3f} {best.shortcut_name}"
            above = "; ".join(f"{row.arm} {row}" for row in untrained if row.clears_shortcut)
            rows.append([f"{mapping}, {hops} hops", shortcut, above or "none"])
    return Table(["slice", "best shortcut", "arms clearly above it"], rows, "Beyond the trained range")


def hops_by_unrolls(results: Results) -> Section | None:
    grids: dict[tuple[str, str], dict[tuple[int, int], float]] = defaultdict(dict)  # by arm and mapping
    for metric, by_arm in results.summaries.items():
        if match := _BY_UNROLLS.fullmatch(metric):
            cell = (int(match["hops"]), int(match["unrolls"]))
            for arm, row in by_arm.items():
                grids[arm, match["mapping"]][cell] = row.estimate.mean
    if not grids:
        return None
    shown = list(grids.items())[: style.MOST_ARMS]
    figure, plots = style.panels(len(shown), 2.5)
    for axes, ((arm, mapping), cells) in zip(plots, shown, strict=True):
        hop_counts = sorted({hops for hops, _ in cells})
        unroll_counts = sorted({unrolls for _, unrolls in cells})
        grid = [[cells.get((hops, unrolls), np.nan) for unrolls in unroll_counts] for hops in hop_counts]
        image = style.heat_map(axes, grid, hop_counts, unroll_counts, (0, 1))
        axes.invert_yaxis()
        trained_rows = sum(hops <= _trained_hops(results, arm) for hops in hop_counts)
        axes.axhline(trained_rows - 0.5, color="white", linestyle=":")
        axes.set(title=f"{style.label(arm)} ({mapping})", xlabel="unrolls at inference", ylabel="hops")
    figure.colorbar(image, ax=plots, label="mean test accuracy", shrink=min(1.0, 2.4 / figure.get_figheight()))
    note = (
        "A model that makes one hop an unroll shows a diagonal or a staircase. Hop counts above the dotted line were "
        "not trained. Metrics named best_unrolls use the count that did best on the validation split."
    )
    return Section("unrolls", "Hops against unrolls", [note], figure)
