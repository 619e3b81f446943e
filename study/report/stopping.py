"""The report's section on models that choose their own unroll count, with a halting gate or an exit rule."""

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
    """One arm's scores on one test slice, with one cap on its unrolls."""

    results: Results
    arm: str
    part: Slice
    cap_name: str
    """The name of the unroll count that caps the loop. It is empty for the model's own cap."""

    def summary(self, measure: str) -> Summary | None:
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
    stopping = [
        scored for scored in _each_slice(results) if scored.summary(CAP_REACHED) and _can_unroll_more_than_once(scored)
    ]
    return _unrolls_used(results, stopping) if stopping else None


def _can_unroll_more_than_once(scored: _Scored) -> bool:
    config = scored.results.config(scored.results.winner(scored.arm))
    return max(config.model.most_unrolls(config.layout), *scored.part.unrolls, 1) > 1


def _rule_label(part: Slice) -> str:
    """The title that says what stops the loop on this slice."""
    if not part.exit:
        return "the model's gate"
    label = f"exit at {part.exit.kind} {part.exit.level:g}"
    return f"{label}, for each token" if part.exit.per_token else label


def _unrolls_used(results: Results, stopping: list[_Scored]) -> Section:
    """The section with a table of the unrolls used, and their plot against difficulty if that varies."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))  # by rule, by arm
    for scored in stopping:
        rule = _rule_label(scored.part)
        for level in scored.part.task.levels():
            if used := scored.summary(scored.part.unrolls_at(level)[-1]):
                curves[rule][scored.arm].append((level, used.estimate.mean))

    measures = (UNROLLS, CAP_REACHED, main_measure(results))
    rows = [
        [scored.arm, scored.name, *(Score(row) if (row := scored.summary(measure)) else "-" for measure in measures)]
        for scored in stopping
    ]
    how_counted = "An example's count is that of its slowest answer. One that never halts counts at the cap."
    if any(scored.part.exit and scored.part.exit.per_token for scored in stopping):
        how_counted += " With an exit for each token, the count and the share are means over its positions."
    table = Table(
        ["arm", "slice", "unrolls", "share that ran to the cap", measures[-1]],
        rows,
        "The unrolls used on each slice",
        how_counted,
    )
    has_one_difficulty = all(len(dict(points)) == 1 for by_arm in curves.values() for points in by_arm.values())
    if has_one_difficulty:
        return Section("halting", "Unrolls used", tables=[table])

    figure, plots = style.panels(len(curves), 2.8)
    for axes, (rule, by_arm) in zip(plots, curves.items(), strict=True):
        levels = sorted({level for points in by_arm.values() for level, _ in points})
        axes.plot(levels, levels, color=style.GREY, linestyle=":")
        for arm, points in by_arm.items():
            axes.plot(*zip(*sorted(points), strict=True), markersize=4, **style.look(results, arm))
        axes.set(title=rule, xlabel="difficulty", ylabel="mean unrolls")
        style.log_scale(axes, "x")
        style.log_scale(axes, "y")
    style.legend(figure, results, list(dict.fromkeys(scored.arm for scored in stopping)), _DIAGONAL)

    note = f"{how_counted} {basis(results.runs(scored.arm) for scored in stopping)}"
    return Section("halting", "Unrolls used against difficulty", [note], figure, [table])
