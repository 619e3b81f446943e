"""The report's sections on trials of several stages: what was learned when, and what was kept."""

import itertools

from matplotlib.lines import Line2D

from search_spaces.spec.slices import stage_slices
from study.analysis import style
from study.analysis.results import Results
from study.analysis.section import Section, Table


def continual(results: Results) -> list[str]:
    """The tasks' own continual measures, and the two that follow from them."""
    own = [name.rpartition("/")[2] for name in results.summaries if name.startswith("test/stage_0.after_0/")]
    return [*own, "forward_transfer", "performance_maintenance"]


def _staged(results: Results) -> list[str]:
    scored = results.summaries.get("test/task_accuracy", {})
    return [arm for arm in results.space.arms if arm in scored][: style.MOST_ARMS]


def curves(results: Results) -> Section | None:
    if not (arms := _staged(results)):
        return None
    figure, plots = style.panels(len(arms), 2.0, sharey=True)
    keys = {}
    for axes, arm in zip(plots, arms, strict=True):
        trials = results.standings[arm].scored
        config = results.config(trials[0])
        for number, part in enumerate(stage_slices(config, results.space.eval, trials[0].seed)):
            metric = part.metric("test", part.task.continual_measures()["task_accuracy"])
            look = style.nth_look(number)
            style.band(axes, [results.curve(trial, metric) for trial in trials], **look)
            keys[number] = Line2D([], [], label=f"the task of stage {number}", **look)
        for before, after in itertools.pairwise(results.curves[trials[0].id]):
            if before.stage != after.stage:
                axes.axvline(before.step, color="black", linestyle=":", linewidth=1)
        axes.set(title=style.label(arm), xlabel="step", xlim=(0, None), ylim=(-0.03, 1.03))
    figure.supylabel("task accuracy on the test split", fontsize="medium")
    style.legend(figure, results, [], *keys.values())
    note = "Each line is the mean over seeds, in a band from the lowest seed to the highest. Dotted lines end a stage."
    return Section("stages", "Learning and forgetting", [note], figure)


def metrics(results: Results) -> Section | None:
    if not (arms := _staged(results)):
        return None

    def cell(arm: str, metric: str) -> str:
        return str(results.summaries.get(f"test/{metric}", {}).get(arm) or "-")

    names = continual(results)
    header = ["arm", *(name.replace("_", " ") for name in names)]
    tables = [Table(header, [[arm, *(cell(arm, name) for name in names)] for arm in arms])]
    for arm in arms:
        stages = range(len(results.space.arms[arm].stages))
        rows = [[f"stage {s}", *(cell(arm, f"stage_{s}.after_{t}/task_accuracy") for t in stages)] for s in stages]
        header = ["task of", *(f"after stage {time}" for time in stages)]
        tables.append(Table(header, rows, f"{arm}: task accuracy by experience and time", folded=True))
    note = (
        "An accuracy is taken at the end of each stage, on that stage's task. Forward transfer "
        "is the area under a later stage's learning curve less that of the first: above 0, later tasks are learned "
        "sooner. Performance maintenance is the change in an earlier task's accuracy by the end: 0 if nothing is "
        "forgotten."
    )
    return Section("continual", "The continual metrics", [note], tables=tables)
