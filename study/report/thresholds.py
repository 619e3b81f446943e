"""The report's section on how long the arms take to reach `eval.threshold`."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from search_spaces.spec.metrics import (
    STEPS_TO_THRESHOLD,
    on_test,
)
from search_spaces.spec.schema import Threshold
from study.analysis.results import Results
from study.analysis.thresholds import (
    PLATEAU_BAND,
    PLATEAU_FLOOR,
    SpeedUp,
    compared_with_each_reference,
    curves,
    has_donors,
    seeds_that_reached,
    seeds_with_plateau,
    some_missed,
    speed_up,
)
from study.report import style
from study.report.section import Section
from study.report.table import Score, Table, basis, summary_cell
from study.report.wording import bound_text

_LETTERS_IN_A_NARROW_TITLE = 24


def section(results: Results) -> Section | None:
    threshold = results.space.eval.threshold
    arms = list(results.summaries.get(on_test(STEPS_TO_THRESHOLD), {}))
    if not threshold or not arms:
        return None
    compared = compared_with_each_reference(results, arms)
    baseline = next(iter(compared), None)

    figure = _figure(results, threshold, arms[: style.MOST_ARMS], baseline)
    tables = [_times_table(results, threshold, arms)]
    speed_ups = [_speed_up_table(results, compared_arms, reference) for reference, compared_arms in compared.items()]
    tables += [table for table in speed_ups if table.rows]

    note = "Each line is the mean over seeds, in a band from the lowest to the highest. "
    if baseline:
        note += f"Grey is {baseline}. "
    note += basis(map(results.runs, arms[: style.MOST_ARMS]))
    return Section("threshold", f"Time to reach {threshold.value:g}", [note], figure, tables)


def _figure(results: Results, threshold: Threshold, arms: list[str], baseline: str | None) -> Figure:
    """A plot for each arm, with its learning curve, the baseline's curve and the threshold."""
    columns = 4 if len(arms) >= 10 and max(map(len, arms)) <= _LETTERS_IN_A_NARROW_TITLE else 3
    figure, plots = style.panels(len(arms), 2.0, columns=columns, sharey=True)
    for axes, arm in zip(plots, arms, strict=True):
        if baseline and arm != baseline:
            style.band(axes, curves(results, threshold, baseline), color=style.GREY)
        style.band(axes, curves(results, threshold, arm), color=style.look(results, arm)["color"])
        axes.axhline(threshold.value, color="black", linestyle=":", linewidth=1)
        axes.set(title=style.label(arm), xlabel="step", xlim=(0, None), ylim=(-0.03, 1.03))
    figure.supylabel(threshold.metric, fontsize="medium")
    keys = [
        Line2D([], [], color=style.look(results, arms[-1])["color"], label="the arm's mean, in its color"),
        style.SEEDS_BAND,
    ]
    if baseline:
        keys.append(Line2D([], [], color=style.GREY, label=style.label(baseline)))
    style.legend(figure, results, [], *keys, Line2D([], [], color="black", linestyle=":", label="threshold"))
    return figure


def _times_table(results: Results, threshold: Threshold, arms: list[str]) -> Table:
    rows = []
    for arm in arms:
        trials = results.standings[arm].scored
        reached = f"{seeds_that_reached(trials)} of {len(trials)}"
        steps = summary_cell(results, on_test(STEPS_TO_THRESHOLD), arm)
        if some_missed(trials) and isinstance(steps, Score):
            steps = Score(steps.summary, " or more")
        plateaus = f"{seeds_with_plateau(results, threshold, arm)} of {len(trials)}"
        rows.append([arm, reached, steps, plateaus, summary_cell(results, threshold.metric, arm)])
    return Table(
        ["arm", "seeds that got there", "steps [95%]", "seeds with a plateau", "score at the end"],
        rows,
        f"The time to reach {threshold.value:g}",
        "A run that never gets there counts as its whole budget. A plateau is a stretch above "
        f"{PLATEAU_FLOOR} and within a band of {PLATEAU_BAND} that lasts a third of the way to the threshold.",
    )


def speed_up_text(found: SpeedUp | None) -> str:
    """A speed-up as text, such as `at least 2.10× [1.50, 2.94]`."""
    if found is None:
        return "unknown"
    interval = f" [{found.interval[0]:.2f}, {found.interval[1]:.2f}]" if found.interval else ""
    return f"{bound_text(found.bound)}{found.ratio:.2f}×{interval}"


def _speed_up_table(results: Results, arms: list[str], baseline: str) -> Table:
    """The speed-ups over the baseline, with a row for each arm that is scored on the baseline's problems."""
    columns = {"in steps": ("steps", False), "in FLOPs": ("flops", False)}
    if has_donors(results):
        columns["in steps, with the donor's"] = ("steps", True)
        columns["in FLOPs, with the donor's"] = ("flops", True)
    baseline_trials = results.standings[baseline].scored
    rows = []
    for arm in arms:
        if arm != baseline and results.problems(arm) == results.problems(baseline):
            trials = results.standings[arm].scored
            speed_ups = [speed_up(baseline_trials, trials, unit, with_donor) for unit, with_donor in columns.values()]
            rows.append([arm, *map(speed_up_text, speed_ups)])
    note = f"It is the time of {baseline} over the arm's, seed by seed. A run that never gets there makes it a bound."
    runs = [results.runs(arm) for arm in (baseline, *(row[0] for row in rows))]
    return Table(["arm", *columns], rows, f"Speed-up over {baseline} [95%]", note, runs)
