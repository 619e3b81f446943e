"""The report's sections on inference: score against inference FLOPs, and whether a loop's state settles."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from search_spaces.spec.metrics import INFERENCE_FLOPS, UNROLLS
from search_spaces.spec.slices import Slice
from study.analysis.costs import unit_of_inference
from study.analysis.formats import flops
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.settling import SETTLED_CHANGE, trajectories
from study.analysis.slices import is_a_loop, main_measure
from study.report import style
from study.report.section import Section
from study.report.table import Cell, Score, Table, basis

_AS_TRAINED = "as trained"
# The style of the marks for each mode of choosing the unroll count at inference. The keys are the legend's labels.
_LOOKS: dict[str, dict[str, Any]] = {
    _AS_TRAINED: {"linestyle": "", "markersize": 8, "markeredgecolor": "black", "zorder": 3},
    "set unroll counts": {"markersize": 3.5, "linewidth": 1},
    "exits": {"linestyle": "", "markerfacecolor": "white"},
    "exits for each token": {"linestyle": "", "marker": "*", "markersize": 8, "markerfacecolor": "white"},
}
_TRAINED_COUNT = Line2D([], [], color="black", linestyle=":", label="the trained count")


class _Point(NamedTuple):
    """An arm's score and inference cost on one slice, at one unroll count or exit rule."""

    mode: str
    """A key of `_LOOKS`."""
    name: str
    cost: float
    """The FLOPs of a forward pass, for one example or one token."""
    score: Summary
    unrolls: Summary | None
    """The unrolls that were used, if the model or an exit rule chooses them."""


def _mode_of(part: Slice) -> str:
    if part.exit:
        return "exits for each token" if part.exit.per_token else "exits"
    return "set unroll counts" if part.unrolls else _AS_TRAINED


def _points(results: Results, arm: str, measure: str) -> Iterator[_Point]:
    """The arm's points on the slices that have the same problems as the slice of the verdict's metric."""
    parts = [part for part in results.test_slices(arm) if part.temperature is None]
    with_the_verdicts_metric = [
        part for part in parts for name in part.unroll_names if part.metric("test", measure, name) == results.metric
    ]
    verdict_slice = (with_the_verdicts_metric or parts)[0]
    tokens = unit_of_inference(results, results.winner(arm), verdict_slice).tokens
    for part in parts:
        has_the_same_problems = (part.task, part.data) == (verdict_slice.task, verdict_slice.data)
        suits_the_model = _mode_of(part) == _AS_TRAINED or is_a_loop(results.winner(arm))
        if not has_the_same_problems or not suits_the_model:
            continue
        for name in part.unroll_names:
            cost, score, unrolls = (
                results.summaries.get(part.metric("test", quantity, name), {}).get(arm)
                for quantity in (INFERENCE_FLOPS, measure, UNROLLS)
            )
            if cost and score:
                label = ".".join(filter(None, [part.name, name])) or _AS_TRAINED
                yield _Point(_mode_of(part), label, cost.estimate.mean / tokens, score, unrolls)


def cost_of_use(results: Results) -> Section | None:
    """The section with score against inference FLOPs.

    It is shown only if some model can run at several costs, or if an arm has a constraint on its inference FLOPs.
    """
    measure = main_measure(results)
    by_arm = {row.arm: list(_points(results, row.arm, measure)) for row in results.headline[: style.MOST_ARMS]}
    all_points = [point for points in by_arm.values() for point in points]
    has_an_inference_limit = any("inference_flops" in arm.constraints for arm in results.space.arms.values())
    has_a_choice = any(point.mode != _AS_TRAINED or point.unrolls for point in all_points)
    if not (has_a_choice or has_an_inference_limit) or len(all_points) < 2:
        return None

    figure, [axes] = style.panels(1, 3.2)
    for arm, points in by_arm.items():
        for mode, look in _LOOKS.items():
            if marks := sorted((point.cost, point.score.estimate.mean) for point in points if point.mode == mode):
                axes.plot(*zip(*marks, strict=True), **style.look(results, arm) | look)
    unit = unit_of_inference(results, results.winner(results.headline[0].arm)).name
    # The x axis has a margin on both sides, so that a difference of 1% does not fill the plot.
    costs = [point.cost for point in all_points]
    axes.set(
        xlabel=f"FLOPs of one {unit}'s forward pass",
        ylabel=f"test {measure}",
        xlim=(min(costs) / 1.3, max(costs) * 1.3),
    )
    style.log_scale(axes, "x")
    modes = [mode for mode in _LOOKS if any(point.mode == mode for point in all_points)]
    plain: dict[str, Any] = {"color": style.GREY, "marker": "o"}
    keys = [Line2D([], [], label=mode, **plain | _LOOKS[mode]) for mode in modes]
    style.legend(figure, results, list(by_arm), *keys)

    rows: list[list[Cell]] = [
        [
            arm,
            point.name,
            flops(point.cost),
            f"{point.unrolls.estimate.mean:.2f}" if point.unrolls else "-",
            Score(point.score),
        ]
        for arm, points in by_arm.items()
        for point in points
    ]
    header = ["arm", "slice", f"FLOPs of one {unit}", "unrolls used", f"test {measure} [95%]"]
    note = (
        "All marks are on the same problems. A model that picks its count is charged for reading its answer after "
        f"each unroll. {basis(map(results.runs, by_arm))}"
    )
    table = Table(header, rows, "Each way of running the models", folded=True)
    return Section("inference", "Score against inference FLOPs", [note], figure, [table])


def settling(results: Results) -> Section | None:
    """The section with the relative change and the norm of each loop's state, by unroll count."""
    by_family = dict(list(trajectories(results).items())[: style.MOST_ARMS])
    if not by_family:
        return None
    figure, [changes_plot, norms_plot] = style.panels(2, 2.6, sharex=True)
    for family, trajectory in by_family.items():
        look = style.look(results, family)
        for axes, by_count in ((changes_plot, trajectory.changes), (norms_plot, trajectory.norms)):
            rows = list(by_count.values())
            means = [row.estimate.mean for row in rows]
            axes.errorbar(list(by_count), means, style.error_bars(rows), markersize=4, elinewidth=0.7, **look)
    trained = {trajectory.trained for trajectory in by_family.values()}
    for family, trajectory in by_family.items():
        for axes in (changes_plot, norms_plot):
            color = style.look(results, family)["color"] if len(trained) > 1 else "black"
            axes.axvline(trajectory.trained, color=color, linestyle=":", linewidth=1)
    changes_plot.set(xlabel="unrolls in scoring", ylabel="change / norm", ylim=(0, None))
    norms_plot.set(xlabel="unrolls in scoring", ylabel="the state's norm", ylim=(0, None))
    for axes in (changes_plot, norms_plot):
        style.log_scale(axes, "x")
        axes.xaxis.set_major_locator(LogLocator(base=2))
    style.legend(figure, results, list(by_family), _TRAINED_COUNT, style.INTERVAL)
    note = (
        f"A loop counts as settled once an unroll changes its state by under {SETTLED_CHANGE:.0%} of its norm, and as "
        "many unrolls again at that pace would change it by under a tenth. A state that only keeps growing also "
        f"changes ever less beside its norm. {basis(map(results.runs, by_family))}"
    )
    return Section("settling", "Whether the loop settles", [note], figure)
