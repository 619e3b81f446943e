"""The report's sections on models that pick their own unroll count, by a gate or by an exit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from matplotlib.lines import Line2D

from search_spaces.spec.metrics import CAP_REACHED, INFERENCE_FLOPS, UNROLLS
from search_spaces.spec.slices import Slice, slices
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.slices import main_measure
from study.report import style
from study.report.section import Section
from study.report.table import Score, Table, basis

_DIAGONAL = Line2D([], [], color=style.GREY, linestyle=":", label="as many unrolls as the difficulty")
_EXIT = Line2D([], [], color="black", marker="o", markerfacecolor="white", linewidth=1, label="with an exit")


@dataclass(frozen=True)
class _Scored:
    """One arm on one test slice, at one cap."""

    results: Results
    arm: str
    part: Slice
    cap_name: str

    def __getitem__(self, measure: str) -> Summary | None:
        return self.results.summaries.get(self.part.metric("test", measure, self.cap_name), {}).get(self.arm)

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.part.name, self.cap_name])) or "as trained"


def _each_slice(results: Results) -> Iterator[_Scored]:
    for row in results.headline[: style.MOST_ARMS]:
        config = results.config(results.winner(row.arm))
        for part in slices(config.task, results.space.eval, "test"):
            yield from (_Scored(results, row.arm, part, cap_name) for cap_name in part.unroll_names)


def sections(results: Results) -> list[Section]:
    every = list(_each_slice(results))
    stopping = [each for each in every if each[CAP_REACHED] and _can_run_several(each)]
    if not stopping:
        return []
    return [_unrolls_used(results, stopping), *filter(None, [_inference(results, every)])]


def _can_run_several(each: _Scored) -> bool:
    config = each.results.config(each.results.winner(each.arm))
    return max(config.model.most_unrolls(config.layout), *each.part.unrolls, 1) > 1


def _unrolls_used(results: Results, stopping: list[_Scored]) -> Section:
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))  # by way and arm
    for each in stopping:
        way = f"exit at {each.part.exit.kind} {each.part.exit.level:g}" if each.part.exit else "the model's gate"
        for level in each.part.task.levels():
            if used := each[each.part.unrolls_at(level)[-1]]:
                curves[way][each.arm].append((level, used.estimate.mean))

    measures = (UNROLLS, CAP_REACHED, main_measure(results))
    rows = [
        [each.arm, each.name, *(Score(row) if (row := each[measure]) else "-" for measure in measures)]
        for each in stopping
    ]
    counting = "An example's count is that of its slowest answer. One that never halts counts at the cap."
    table = Table(
        ["arm", "slice", "unrolls", "share that ran to the cap", measures[-1]],
        rows,
        "The unrolls used on each slice",
        counting,
    )
    if all(len(dict(points)) == 1 for by_arm in curves.values() for points in by_arm.values()):  # one difficulty
        return Section("halting", "Unrolls used", tables=[table])

    figure, plots = style.panels(len(curves), 2.8)
    for axes, (way, by_arm) in zip(plots, curves.items(), strict=True):
        levels = sorted({level for points in by_arm.values() for level, _ in points})
        axes.plot(levels, levels, color=style.GREY, linestyle=":")
        for arm, points in by_arm.items():
            axes.plot(*zip(*sorted(points), strict=True), markersize=4, **style.look(results, arm))
        axes.set(title=way, xlabel="difficulty", ylabel="mean unrolls")
        style.log_scale(axes, "x")
        style.log_scale(axes, "y")
    style.legend(figure, results, list(dict.fromkeys(each.arm for each in stopping)), _DIAGONAL)

    note = f"{counting} {basis(results.runs(each.arm) for each in stopping)}"
    return Section("halting", "Unrolls used against difficulty", [note], figure, [table])


def _inference(results: Results, every: list[_Scored]) -> Section | None:
    measure = main_measure(results)
    figure, [axes] = style.panels(1, 3.0)
    by_arm: dict[str, list[_Scored]] = defaultdict(list)
    for each in every:
        by_arm[each.arm].append(each)
    for arm, (default, *others) in by_arm.items():
        exits = [each for each in others if each.part.task == default.part.task and _can_run_several(each)]
        for marked, own in ((True, [default]), (False, exits)):
            pairs = [(each[INFERENCE_FLOPS], each[measure]) for each in own]
            points = sorted((cost.estimate.mean, score.estimate.mean) for cost, score in pairs if cost and score)
            if points:
                look = style.look(results, arm)
                if not marked:
                    look |= {"markerfacecolor": "white", "linewidth": 1}
                axes.plot(*zip(*points, strict=True), **look)
    least, most = axes.dataLim.intervalx  # with room on both sides, a difference of 1% does not fill the plot
    if not least < most:
        return None
    axes.set(xlabel="FLOPs of one example's forward pass", ylabel=f"test {measure}", xlim=(least / 1.5, most * 1.5))
    style.log_scale(axes, "x")
    style.legend(figure, results, list(by_arm), _EXIT)
    note = (
        "On the problems of the default test slice. A filled mark is the model as it was trained, and open ones are "
        "exits. A model that picks its count is charged for reading its answer after each unroll."
    )
    return Section("inference", "Score against inference FLOPs", [f"{note} {basis(map(results.runs, by_arm))}"], figure)
