"""The report's sections on the test slices: each arm on each, and the score against the unroll count."""

from study.analysis.results import Results
from study.analysis.slices import ByUnrolls, SliceScores, main_measure, scores_by_slice, scores_by_unrolls
from study.report import style
from study.report.section import Section
from study.report.table import Cell, Score, Table, basis, marked, shortcut_cell

_DEFAULT = "default"


def _best_shortcut_cell(scores: SliceScores) -> str:
    rows = [row for row in scores.by_arm.values() if row.shortcut is not None]
    if not rows:
        return "-"
    best = min(rows, key=lambda row: row.measure.cost(row.shortcut or 0))
    return shortcut_cell(best)


def by_slice(results: Results) -> Section | None:
    """The section with a table of each family's score on each test slice."""
    slices = scores_by_slice(results)
    if len(slices) < 2:
        return None
    families = [family for family in results.behind if any(family in scores.by_arm for scores in slices.values())]
    rows = [
        [name or _DEFAULT, *(marked(scores.by_arm.get(family)) for family in families), _best_shortcut_cell(scores)]
        for name, scores in slices.items()
    ]
    caption = f"Test {main_measure(results)} [95%] on each slice, of the runs behind the answer"
    table = Table(["slice", *families, "best shortcut"], rows, caption)
    return Section("each_slice", "The test slices", tables=[table])


def by_unrolls(results: Results) -> Section | None:
    """The section with the looped arms' scores against the unroll count, with a plot and a table for each slice."""
    slices = scores_by_unrolls(results)
    if not slices:
        return None
    measure = f"test {main_measure(results)}"
    figure, plots = style.panels(len(slices), 2.4, sharey=True)
    arms = [arm for arm in results.space.arms if any(arm in by_arm for by_arm in slices.values())][: style.MOST_ARMS]
    for axes, (name, by_arm) in zip(plots, slices.items(), strict=True):
        counts = sorted({count for result in by_arm.values() for count in result.scores})
        for index, arm in enumerate(arm for arm in arms if arm in by_arm):
            points = {counts.index(count): row for count, row in by_arm[arm].scores.items()}
            style.dodged(axes, points, index, len(arms), style.look(results, arm))
        axes.set_xticks(range(len(counts)), map(str, counts))
        axes.set(title=name, xlabel="unrolls in scoring")
    figure.supylabel(measure, fontsize="medium")
    style.legend(figure, results, arms, style.INTERVAL)
    tables = [_unrolls_table(name, measure, by_arm) for name, by_arm in slices.items()]
    shown = [row for by_arm in slices.values() for arm in arms if arm in by_arm for row in by_arm[arm].scores.values()]
    note = f"The same trained loops, scored with fewer or more unrolls. {basis((row.runs for row in shown), shown)}"
    return Section("by_unrolls", "Score against the unroll count", [note], figure, tables)


def _unrolls_table(name: str, measure: str, by_arm: dict[str, ByUnrolls]) -> Table:
    counts = sorted({count for result in by_arm.values() for count in result.scores})
    header = ["arm", *(f"{count} unrolls" if count > 1 else "1 unroll" for count in counts)]
    rows: list[list[Cell]] = [
        [arm, *(Score(result.scores[count]) if count in result.scores else "-" for count in counts)]
        for arm, result in by_arm.items()
    ]
    note = ""
    if all(result.collapsed is not None for result in by_arm.values()):
        header.append("runs that collapse")
        note = "A run collapses if, at the most unrolls, it has under half of its best accuracy."
        for row, result in zip(rows, by_arm.values(), strict=True):
            row.append(f"{result.collapsed} of {result.runs}")
    on_the_slice = f", on {name}" if name else ""
    return Table(header, rows, f"{measure.capitalize()} [95%] by unroll count{on_the_slice}", note)
