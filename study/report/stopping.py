"""The report's section on models that pick their own unroll count, by a gate or by an exit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from matplotlib.lines import Line2D

from search_spaces.spec.metrics import CAP_REACHED, UNROLLS
from search_spaces.spec.slices import Slice, slices
from study.analysis.results import Results
from study.analysis.runs import Summary
from study.analysis.slices import main_measure
from study.report import style
from study.report.section import Section
from study.report.table import Score, Table, basis

_DIAGONAL = Line2D([], [], color=style.GREY, linestyle=":", label="as many unrolls as the difficulty")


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


def section(results: Results) -> Section | None:
    stopping = [each for each in _each_slice(results) if each[CAP_REACHED] and _can_run_several(each)]
    return _unrolls_used(results, stopping) if stopping else None


def _can_run_several(each: _Scored) -> bool:
    config = each.results.config(each.results.winner(each.arm))
    return max(config.model.most_unrolls(config.layout), *each.part.unrolls, 1) > 1


def _unrolls_used(results: Results, stopping: list[_Scored]) -> Section:
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))  # by way and arm
    for each in stopping:
        way = f"exit at {each.part.exit.kind} {each.part.exit.level:g}" if each.part.exit else "the model's gate"
        way += ", for each token" if each.part.exit and each.part.exit.per_token else ""
        for level in each.part.task.levels():
            if used := each[each.part.unrolls_at(level)[-1]]:
                curves[way][each.arm].append((level, used.estimate.mean))

    measures = (UNROLLS, CAP_REACHED, main_measure(results))
    rows = [
        [each.arm, each.name, *(Score(row) if (row := each[measure]) else "-" for measure in measures)]
        for each in stopping
    ]
    counting = "An example's count is that of its slowest answer. One that never halts counts at the cap."
    if any(each.part.exit and each.part.exit.per_token for each in stopping):
        counting += " With an exit for each token, the count and the share are means over its positions."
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
