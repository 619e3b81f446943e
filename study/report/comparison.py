"""Several studies on one page."""

import os
from collections.abc import Sequence
from functools import partial

from study.analysis.results import Results
from study.report import style
from study.report.answer import answer
from study.report.arms import draw_scores, shortcut_text
from study.report.fine_print import caveats
from study.report.first_screen import FirstScreen
from study.report.page import compose
from study.report.section import Section, Table, summary_cell

_MOST_METRICS = 40
_BUDGET = "Each study at its own full budget."


def _scores(studies: dict[str, Results]) -> Section | None:
    scored = {name: results for name, results in studies.items() if results.headline}
    if not scored:
        return None
    rows = max(min(len(results.headline), style.MOST_ARMS) for results in scored.values())
    one_metric = len({results.metric for results in scored.values()}) == 1
    figure, plots = style.panels(len(scored), 1.0 + 0.42 * rows, columns=2, sharex=one_metric)
    for axes, (name, results) in zip(plots, scored.items(), strict=True):
        draw_scores(axes, results)
        axes.set_title(style.label(name))
    style.legend(figure, next(iter(scored.values())), [], *style.SCORE_KEYS, style.SHORTCUT)
    cells = [
        [name, row.arm, results.metric, str(row), str(row.seeds), shortcut_text(row)]
        for name, results in scored.items()
        for row in results.headline
    ]
    table = Table(["study", "arm", "metric", "mean [95%]", "seeds", "best shortcut"], cells, "The scores")
    return Section("arms", "The arms", [], figure, [table], budget=_BUDGET)


def _shared_metrics(studies: dict[str, Results]) -> Section | None:
    first, *others = studies.values()
    shared = [name for name in first.summaries if all(name in other.summaries for other in others)]
    tables = []
    for metric in shared[:_MOST_METRICS]:
        arms = dict.fromkeys(arm for results in studies.values() for arm in results.summaries[metric])
        rows = []
        for arm in arms:
            cells = [summary_cell(results, metric, arm) for results in studies.values()]
            rows.append([arm, *cells])
        tables.append(Table(["arm", *studies], rows, metric, folded=metric != first.metric))
    return Section("metrics", "The metrics that all have", tables=tables, budget=_BUDGET) if tables else None


def _notes(studies: dict[str, Results]) -> list[str]:
    notes = []
    test_sets = [(each.space.eval.seed, each.problems(row.arm)) for each in studies.values() for row in each.headline]
    if any(test_set != test_sets[0] for test_set in test_sets):
        notes.append("These arms are not all scored on the same problems.")
    for name, results in studies.items():
        notes += [f"{name}: {caveat}" for caveat in caveats(results)]
    return notes


def compare(results: Sequence[Results]) -> bytes:
    """The page. Studies are named by their folders, with as much of the path as tells them apart."""
    common = os.path.commonpath([each.folder.path.parent for each in results])
    studies = {str(each.folder.path.relative_to(common)): each for each in results}
    lead = "There is no verdict between studies: each chose its own budget, search and test set."
    return compose(
        [partial(_scores, studies), partial(_shared_metrics, studies)],
        results,
        name=" · ".join(studies),
        question=f"{len(studies)} studies side by side",
        first=FirstScreen(lead, [], "", [f"{name}: {' '.join(answer(each))}" for name, each in studies.items()]),
        caveats=_notes(studies),
    )
