"""The report's sections on continual learning: what trials of several stages learn in each, and what they forget."""

import itertools

from matplotlib.lines import Line2D

from search_spaces.spec.metrics import (
    ACROSS_STAGES,
    TASK_ACCURACY,
    measure_name,
    on_test,
    stage_metric,
)
from search_spaces.spec.slices import stage_slices
from study.analysis.results import Results
from study.report import style
from study.report.section import Section
from study.report.table import Table, basis, summary_cell

_STAGE_END = Line2D([], [], color="black", linestyle=":", label="a stage's end")
_MEANINGS = (
    "An accuracy is taken at the end of each stage, on that stage's task. Forward transfer "
    "is the area under a later stage's learning curve less that of the first: above 0, later tasks are learned "
    "sooner. It favors a slow start, which the transfer log ratio does not: at 1, a later task costs half the "
    "errors of the first, and at 2 a quarter. Performance maintenance is the change in an earlier task's accuracy "
    "by the end: 0 if nothing is forgotten."
)


def continual(results: Results) -> list[str]:
    """The names of the continual-learning measures: the tasks' per-stage ones, then the ones across stages."""
    per_stage = []
    for metric in results.summaries:
        measure = measure_name(metric)
        if metric == stage_metric(measure, stage=0, after=0):
            per_stage.append(measure)
    return [*per_stage, *(measure for measure in ACROSS_STAGES if on_test(measure) in results.summaries)]


def _staged_arms(results: Results) -> list[str]:
    scored = results.summaries.get(on_test(TASK_ACCURACY), {})
    return [arm for arm in results.space.arms if arm in scored][: style.MOST_ARMS]


def curves(results: Results) -> Section | None:
    """The section with a plot for each arm, of the accuracy on each stage's task throughout training."""
    arms = _staged_arms(results)
    if not arms:
        return None
    figure, plots = style.panels(len(arms), 2.0, sharey=True)
    keys = {}
    for axes, arm in zip(plots, arms, strict=True):
        trials = results.standings[arm].scored
        config = results.config(trials[0])
        for number, part in enumerate(stage_slices(config, results.space.eval, trials[0].seed)):
            metric = part.metric("test", part.task.continual_measures()[TASK_ACCURACY])
            look = style.nth_look(number)
            style.band(axes, [results.curve(trial, metric) for trial in trials], **look)
            keys[number] = Line2D([], [], label=f"the task of stage {number}", **look)
        for before, after in itertools.pairwise(results.curves[trials[0].id]):
            if before.stage != after.stage:
                axes.axvline(before.step, color="black", linestyle=":", linewidth=1)
        axes.set(title=style.label(arm), xlabel="step", xlim=(0, None), ylim=(-0.03, 1.03))
    figure.supylabel("task accuracy on the test split", fontsize="medium")
    style.legend(figure, results, [], *keys.values(), style.SEEDS_BAND, _STAGE_END)
    note = "Each line is the mean over seeds, in a band from the lowest seed to the highest. Dotted lines end a stage."
    return Section("stages", "Learning and forgetting", [f"{note} {basis(map(results.runs, arms))}"], figure)


def _continual_table(results: Results, arms: list[str]) -> Table:
    measures = continual(results)
    rows = []
    for arm in arms:
        cells = [summary_cell(results, on_test(measure), arm) for measure in measures]
        rows.append([arm, *cells])
    return Table(
        ["arm", *(measure.replace("_", " ") for measure in measures)], rows, "The continual metrics [95%]", _MEANINGS
    )


def _stage_by_stage_table(results: Results, arm: str) -> Table:
    stages = range(len(results.space.arms[arm].stages))
    rows = []
    for stage in stages:
        cells = [summary_cell(results, stage_metric(TASK_ACCURACY, stage, after), arm) for after in stages]
        rows.append([f"stage {stage}", *cells])
    header = ["task of", *(f"after stage {after}" for after in stages)]
    return Table(header, rows, f"{arm}: task accuracy by experience and time", folded=True)


def metrics(results: Results) -> Section | None:
    """The section with the continual-learning metrics, and each arm's accuracy on each task after each stage."""
    arms = _staged_arms(results)
    if not arms:
        return None
    tables = [_continual_table(results, arms)]
    tables += [_stage_by_stage_table(results, arm) for arm in arms]
    return Section("continual", "The continual metrics", tables=tables)
