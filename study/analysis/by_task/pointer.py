"""Pointer chasing in the report: accuracy by hop count, and by hop count and unroll count."""

import re
from collections import defaultdict

import numpy as np
from matplotlib.patches import Patch

from study.analysis import style
from study.analysis.results import Results, Summary
from study.analysis.section import Section, Table

_TRAINED = Patch(color="#e3eef7", label="trained hop counts")


def _trained_hops(results: Results, arm: str) -> int:
    return results.config(results.standings[arm].scored[0]).trained.hardest


def by_hops(results: Results) -> Section | None:
    found: dict[str, dict[int, dict[str, Summary]]] = defaultdict(dict)  # by mapping, hops and arm
    for metric, rows in results.summaries.items():
        if match := re.fullmatch(r"test/([a-z]+)_hops_(\d+)/accuracy", metric):
            found[match[1]][int(match[2])] = rows
    arms = [row.arm for row in results.headline if row.arm in results.winners("pointer")][: style.MOST_ARMS]
    if not found or not arms:
        return None
    trained = {arm: _trained_hops(results, arm) for arm in arms}
    figure, plots = style.panels(len(found), 3.2, sharey=True)
    for axes, (mapping, slices) in zip(plots, found.items(), strict=True):
        hops = sorted(slices)
        for index, arm in enumerate(arms):
            points = {x: slices[k][arm] for x, k in enumerate(hops) if arm in slices[k]}
            style.dodged(axes, points, index, len(arms), style.look(results, arm))
        axes.plot([max(row.shortcut or 0 for row in slices[k].values()) for k in hops], "--_", color=style.GREY)
        axes.axvspan(
            -0.5, sum(k <= min(trained.values()) for k in hops) - 0.5, color=_TRAINED.get_facecolor(), zorder=0
        )
        axes.set_xticks(range(len(hops)), map(str, hops))
        axes.set(title=f"mapping: {mapping}", xlabel="hops", xlim=(-0.5, len(hops) - 0.5), ylim=(-0.03, 1.03))
    plots[0].set_ylabel("test accuracy")
    style.legend(figure, results, arms, style.SHORTCUT, _TRAINED)
    note = (
        "A random function soon falls into a short cycle, so stopping early is often right by luck: a score on it "
        "shows extrapolation only above the dashed line. One cycle through all states allows no such luck."
    )
    beyond = [
        [f"{mapping}, {k} hops", *_against_shortcut(untrained)]
        for mapping, slices in found.items()
        for k, rows in sorted(slices.items())
        if (untrained := [rows[arm] for arm in arms if arm in rows and k > trained[arm]])
    ]
    table = Table(["slice", "best shortcut", "arms clearly above it"], beyond, "Beyond the trained range")
    return Section("slices", "Accuracy by hop count", [note], figure, [table] * bool(beyond))


def _against_shortcut(rows: list[Summary]) -> list[str]:
    best, clear = max(rows, key=lambda row: row.shortcut or 0), [row for row in rows if row.clears_shortcut]
    return [f"{best.shortcut or 0:.3f} {best.shortcut_name}", "; ".join(f"{row.arm} {row}" for row in clear) or "none"]


def hops_by_unrolls(results: Results) -> Section | None:
    grids: dict[tuple[str, str], dict[tuple[int, int], float]] = defaultdict(dict)  # by arm and mapping
    for metric, rows in results.summaries.items():
        if match := re.fullmatch(r"test/([a-z]+)_hops_(\d+)\.unrolls_(\d+)/accuracy", metric):
            for arm, row in rows.items():
                grids[arm, match[1]][int(match[2]), int(match[3])] = row.estimate.mean
    if not grids:
        return None
    shown = list(grids.items())[: style.MOST_ARMS]
    figure, plots = style.panels(len(shown), 2.5)
    for axes, ((arm, mapping), cells) in zip(plots, shown, strict=True):
        hops, unrolls = (sorted(set(values)) for values in zip(*cells, strict=True))
        grid = [[cells.get((k, count), np.nan) for count in unrolls] for k in hops]
        image = style.heat_map(axes, grid, hops, unrolls, (0, 1))
        axes.invert_yaxis()
        axes.axhline(sum(k <= _trained_hops(results, arm) for k in hops) - 0.5, color="white", linestyle=":")
        axes.set(title=f"{style.label(arm)} ({mapping})", xlabel="unrolls at inference", ylabel="hops")
    figure.colorbar(image, ax=plots, label="mean test accuracy", shrink=min(1.0, 2.4 / figure.get_figheight()))
    note = (
        "A model that makes one hop an unroll shows a diagonal or a staircase. Hop counts above the dotted line were "
        "not trained. Metrics named best_unrolls use the count that did best on the validation split."
    )
    return Section("unrolls", "Hops against unrolls", [note], figure)
