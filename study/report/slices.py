"""The report's sections on the test slices: each arm on each, and the score against the unroll count."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean

from study.analysis.findings import Findings
from study.analysis.formats import flops, listed, number
from study.analysis.results import Results, Summary
from study.analysis.slices import ByUnrolls, SliceScores, main_measure, scores_by_slice, scores_by_unrolls
from study.report import style
from study.report.section import Section, Table, shortcut_cell

_DEFAULT = "as trained"


def _cell(row: Summary | None) -> str:
    if row is None:
        return "-"
    return f"{row} ✓" if row.shortcut is not None and row.clears_shortcut else str(row)


def _best_shortcut_cell(scores: SliceScores) -> str:
    rows = [row for row in scores.by_arm.values() if row.shortcut is not None]
    if not rows:
        return "-"
    best = min(rows, key=lambda row: row.measure.cost(row.shortcut or 0))
    return shortcut_cell(best)


def by_slice(results: Results) -> Section | None:
    slices = scores_by_slice(results)
    if len(slices) < 2:
        return None
    arms = [arm for arm in results.space.arms if any(arm in scores.by_arm for scores in slices.values())]
    rows = [
        [name or _DEFAULT, *(_cell(scores.by_arm.get(arm)) for arm in arms), _best_shortcut_cell(scores)]
        for name, scores in slices.items()
    ]
    tables = [Table(["slice", *arms, "best shortcut"], rows, f"Test {main_measure(results)} [95%] on each slice")]
    tables += _near_the_cost(Findings(results), slices)
    note = "A tick marks a score that is clearly better than the best shortcut."
    summed_up = list(_beyond_training(results, slices))
    return Section("each_slice", "Every slice", [*summed_up, note], tables=tables, findings=summed_up)


def _beyond_training(results: Results, slices: dict[str, SliceScores]) -> Iterator[str]:
    beyond = {name: scores for name, scores in slices.items() if scores.untrained_in}
    if not beyond:
        return
    judged = {name: scores for name, scores in beyond.items() if scores.can_be_judged}
    arms_by_wins: dict[tuple[str, ...], list[str]] = {}
    for arm in dict.fromkeys(arm for scores in judged.values() for arm in scores.untrained_in):
        wins = [
            name for name, scores in judged.items() if arm in scores.untrained_in and scores.by_arm[arm].clears_shortcut
        ]
        arms_by_wins.setdefault(tuple(wins), []).append(arm)
    clauses = [f"{listed(arms)} on {listed(wins)}" for wins, arms in arms_by_wins.items() if wins]
    where = "Beyond what was trained, and at the full budget" if results.space.ladder else "Beyond what was trained"
    text = f"{where}, no arm is clearly better than the best shortcut"
    if clauses:
        text = f"{where}, these are clearly better than the best shortcut: {'; '.join(clauses)}"
    if solved := [name for name in beyond if name not in judged]:
        text += f". A shortcut solves {listed(solved)}, where no arm can be judged"
    yield f"{text}."


def _near_the_cost(findings: Findings, slices: dict[str, SliceScores]) -> list[Table]:
    crossings = {family: trials for family, trials in findings.crossings.items() if trials}
    if not crossings or not findings.multipliers:
        return []

    def mean(family: str, scores: SliceScores) -> str:
        metric = scores.by_arm[family].metric if family in scores.by_arm else ""
        values = [trial.scores[metric].value for trial in crossings[family] if metric in trial.scores]
        return number(fmean(values) if values else None)

    rows = [[name or _DEFAULT, *(mean(family, scores) for family in crossings)] for name, scores in slices.items()]
    budgets = [flops(geometric_mean(trial.budget_flops for trial in trials)) for trials in crossings.values()]
    rows += [["training FLOPs", *budgets], ["runs", *(str(len(trials)) for trials in crossings.values())]]
    target = findings.results.space.confirm.target
    caption = f"Mean test {main_measure(findings.results)} at the budgets at which repeats first reach {target:g}"
    return [Table(["slice", *crossings], rows, caption)]


def by_unrolls(results: Results) -> Section | None:
    slices = scores_by_unrolls(results)
    if not slices:
        return None
    measure = f"test {main_measure(results)}"
    figure, plots = style.panels(len(slices), 3.0, sharey=True)
    arms = [arm for arm in results.space.arms if any(arm in own for own in slices.values())][: style.MOST_ARMS]
    for axes, (name, by_arm) in zip(plots, slices.items(), strict=True):
        counts = sorted({count for own in by_arm.values() for count in own.scores})
        for index, arm in enumerate(arm for arm in arms if arm in by_arm):
            points = {counts.index(count): row for count, row in by_arm[arm].scores.items()}
            style.dodged(axes, points, index, len(arms), style.look(results, arm))
        axes.set_xticks(range(len(counts)), map(str, counts))
        axes.set(title=name, xlabel="unrolls in scoring")
    figure.supylabel(measure, fontsize="medium")
    style.legend(figure, results, arms, style.INTERVAL)
    tables = [_unrolls_table(name, measure, by_arm) for name, by_arm in slices.items()]
    note = "The same trained models, scored with fewer or more unrolls. An untied one repeats its last blocks."
    if any(own.collapsed is not None for by_arm in slices.values() for own in by_arm.values()):
        note += " A run collapses if, at the most unrolls, it has under half of its best accuracy."
    return Section("by_unrolls", "Score against the unroll count", [note], figure, tables)


def _unrolls_table(name: str, measure: str, by_arm: dict[str, ByUnrolls]) -> Table:
    counts = sorted({count for own in by_arm.values() for count in own.scores})
    header = ["arm", *(f"{count} unrolls" if count > 1 else "1 unroll" for count in counts)]
    rows = [[arm, *(str(own.scores.get(count, "-")) for count in counts)] for arm, own in by_arm.items()]
    if all(own.collapsed is not None for own in by_arm.values()):
        header.append("runs that collapse")
        for row, own in zip(rows, by_arm.values(), strict=True):
            row.append(f"{own.collapsed} of {own.runs}")
    return Table(header, rows, f"{measure.capitalize()} [95%] by unroll count{f', on {name}' if name else ''}")
