"""Several studies on one page."""

import os
from collections.abc import Sequence

from study.analysis import style
from study.analysis.answer import answer, caveats
from study.analysis.arms import draw_scores, shortcut_text
from study.analysis.report import compose
from study.analysis.results import Results
from study.analysis.section import Section, Table

_MOST_METRICS = 40


def _scores(studies: dict[str, Results]) -> Section | None:
    if not (scored := {name: results for name, results in studies.items() if results.headline}):
        return None
    rows = max(min(len(results.headline), style.MOST_ARMS) for results in scored.values())
    one_metric = len({results.metric for results in scored.values()}) == 1
    figure, plots = style.panels(len(scored), 1.0 + 0.42 * rows, columns=2, sharex=one_metric)
    for axes, (name, results) in zip(plots, scored.items(), strict=True):
        draw_scores(axes, results)
        axes.set_title(style.label(name))
    style.legend(figure, next(iter(scored.values())), [], *style.SCORE_KEYS, style.SHORTCUT)
    cells = [
        [name, row.arm, results.metric, str(row), str(len(row.estimate.values)), shortcut_text(row)]
        for name, results in scored.items()
        for row in results.headline
    ]
    table = Table(["study", "arm", "metric", "mean [95%]", "seeds", "best shortcut"], cells)
    return Section("arms", "The arms", [], figure, [table])


def _shared_metrics(studies: dict[str, Results]) -> Section | None:
    first, *others = studies.values()
    shared = [name for name in first.summaries if all(name in other.summaries for other in others)]
    tables = []
    for metric in shared[:_MOST_METRICS]:
        columns = [results.summaries[metric] for results in studies.values()]
        arms = dict.fromkeys(arm for column in columns for arm in column)
        rows = [[arm, *(str(column.get(arm, "-")) for column in columns)] for arm in arms]
        tables.append(Table(["arm", *studies], rows, metric, folded=metric != first.metric))
    return Section("metrics", "The metrics that all have", tables=tables) if tables else None


def compare(results: Sequence[Results]) -> bytes:
    """The page. Studies are named by their folders, with as much of the path as tells them apart."""
    common = os.path.commonpath([each.folder.path.parent for each in results])
    studies = {str(each.folder.path.relative_to(common)): each for each in results}
    notes = ["There is no verdict between studies: each chose its own budget, search and exam."]
    exams = [(each.space.eval.seed, each.exam(row.arm)) for each in results for row in each.headline]
    if any(exam != exams[0] for exam in exams):
        notes.append("These arms are not all scored on the same problems.")
    notes += [f"{name}: {caveat}" for name, each in studies.items() for caveat in caveats(each)]
    answers = [f"{name}: {' '.join(answer(each))}" for name, each in studies.items()]
    title = f"{len(studies)} studies side by side"
    files = compose(
        lambda: [_scores(studies), _shared_metrics(studies)], " · ".join(studies), title, results, answers, notes
    )
    return files["report.html"]
