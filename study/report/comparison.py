"""Several studies on one page."""

import os
from collections.abc import Sequence
from functools import partial

from study.analysis.finding import Part
from study.analysis.findings import Findings
from study.analysis.results import Results
from study.report import style
from study.report.arms import draw_scores
from study.report.page import compose
from study.report.section import Section
from study.report.table import Table, marked, shortcut_cell, summary_cell
from study.report.wording import paragraphs

_MOST_METRICS = 40


def _scores(studies: dict[str, Results]) -> Section | None:
    """The section with a plot of each study's arms, and one table of all their scores."""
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
        [name, row.arm, str(row.runs.budgets), results.metric, str(marked(row)), str(row.seeds), shortcut_cell(row)]
        for name, results in scored.items()
        for row in results.headline
    ]
    table = Table(["study", "arm", "budget", "metric", "mean [95%]", "seeds", "best shortcut"], cells, "The scores")
    return Section("arms", "The arms", ["Each study at its own full budget."], figure, [table])


def _shared_metrics(studies: dict[str, Results]) -> Section | None:
    """The section with a table for each metric that all the studies have."""
    first, *others = studies.values()
    shared = [name for name in first.summaries if all(name in other.summaries for other in others)]
    tables = []
    for metric in shared[:_MOST_METRICS]:
        arms = dict.fromkeys(arm for results in studies.values() for arm in results.summaries[metric])
        rows = []
        for arm in arms:
            cells = [str(summary_cell(results, metric, arm)) for results in studies.values()]
            rows.append([arm, *cells])
        tables.append(
            Table(["arm", *studies], rows, metric, "Each study at its own full budget.", folded=metric != first.metric)
        )
    return Section("metrics", "The metrics that all have", tables=tables) if tables else None


def _notes(studies: dict[str, Results]) -> list[str]:
    notes = []
    test_sets = [
        (study.space.eval.seed, study.problems(row.arm)) for study in studies.values() for row in study.headline
    ]
    if any(test_set != test_sets[0] for test_set in test_sets):
        notes.append("These arms are not all scored on the same problems.")
    return notes


def compare(results: Sequence[Results]) -> bytes:
    """An HTML page that shows the studies side by side.

    Each study is named by its folder, with as much of the path as is needed to tell the studies apart.
    """
    common = os.path.commonpath([study.folder.path.parent for study in results])
    studies = {str(study.folder.path.relative_to(common)): study for study in results}
    no_verdict = "There is no verdict between studies: each chose its own budget, search and test set."
    findings = {name: Findings(study) for name, study in studies.items()}

    def paragraphs_of_all(*parts: Part) -> list[str]:
        return [
            f"{name}: {text}"
            for name, study_findings in findings.items()
            for text in paragraphs(study_findings.of(*parts))
        ]

    return compose(
        [partial(_scores, studies), partial(_shared_metrics, studies)],
        results,
        name=" · ".join(studies),
        question=f"{len(studies)} studies side by side",
        answer=paragraphs_of_all(Part.STATE, Part.ANSWER),
        beside=[no_verdict, *_notes(studies)],
        caveats=paragraphs_of_all(Part.BESIDE, Part.CAVEAT),
        notes=paragraphs_of_all(Part.NOTE),
    )
