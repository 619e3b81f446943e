"""The report's section on how long the arms take to reach `eval.threshold`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from search_spaces.spec.metrics import (
    DONOR_FLOPS,
    DONOR_STEPS,
    FLOPS_TO_THRESHOLD,
    STEPS_TO_THRESHOLD,
    THRESHOLD_REACHED,
    on_test,
)
from search_spaces.spec.schema import Threshold
from study.analysis.formats import listed
from study.analysis.results import Results
from study.analysis.statistics import Estimate
from study.record.entries import Trial
from study.report import style
from study.report.section import Section, Table, summary_cell

# On a plateau the score is above the floor, and yet stays within the band.
_PLATEAU_FLOOR = 0.2
_PLATEAU_BAND = 0.1
# A plateau lasts at least this share of the way to the threshold, and at least this many evaluations.
_PLATEAU_SHARE = 1 / 3
_PLATEAU_EVALUATIONS = 3

_OWN_COST = {"steps": on_test(STEPS_TO_THRESHOLD), "flops": on_test(FLOPS_TO_THRESHOLD)}
_DONOR_COST = {"steps": on_test(DONOR_STEPS), "flops": on_test(DONOR_FLOPS)}

Curve = Sequence[tuple[float, float]]
"""The (step, score) of each evaluation."""


def _flat_spans(curve: Curve) -> Iterator[tuple[float, float]]:
    """The first and last step of each stretch that is high enough, flat enough and has enough evaluations."""
    for start, (first_step, first_score) in enumerate(curve):
        low = first_score
        high = first_score
        for evaluations, (step, score) in enumerate(curve[start:], start=1):
            low = min(low, score)
            high = max(high, score)
            if low < _PLATEAU_FLOOR or high - low > _PLATEAU_BAND:
                break
            if evaluations >= _PLATEAU_EVALUATIONS:
                yield first_step, step


def plateau(curve: Curve, threshold: float) -> tuple[float, float] | None:
    """The first and last step of the longest plateau before the curve reaches the threshold, if it has one."""
    crossing = next((index for index, (_, score) in enumerate(curve) if score >= threshold), len(curve))
    spans = list(_flat_spans(curve[:crossing]))
    if not spans:
        return None
    first, last = max(spans, key=lambda span: span[1] - span[0])
    whole_way, _ = curve[min(crossing, len(curve) - 1)]
    if last - first < _PLATEAU_SHARE * whole_way:
        return None
    return first, last


def _curves(results: Results, threshold: Threshold, arm: str) -> list[Curve]:
    return [results.curve(trial, threshold.metric) for trial in results.standings[arm].scored]


def _seeds_with_plateau(results: Results, threshold: Threshold, arm: str) -> int:
    return sum(plateau(curve, threshold.value) is not None for curve in _curves(results, threshold, arm))


def _seeds_that_reached(trials: list[Trial]) -> int:
    return sum(trial.scores[on_test(THRESHOLD_REACHED)].value == 1 for trial in trials)


def _some_missed(trials: list[Trial]) -> bool:
    return _seeds_that_reached(trials) < len(trials)


def _cost(trial: Trial, unit: str, with_donor: bool) -> float:
    cost = trial.scores[_OWN_COST[unit]].value
    if with_donor and _DONOR_COST[unit] in trial.scores:
        cost += trial.scores[_DONOR_COST[unit]].value
    return cost


def speed_up(baseline: list[Trial], trials: list[Trial], unit: str, with_donor: bool) -> str:
    """The geometric mean of the ratios, seed by seed. A run that never got there makes it a bound."""
    baseline_by_seed = {trial.seed: trial for trial in baseline}
    ours = [trial for trial in trials if trial.seed in baseline_by_seed]
    theirs = [baseline_by_seed[trial.seed] for trial in ours]
    if not ours or (_some_missed(ours) and _some_missed(theirs)):
        return "unknown"
    pairs = zip(theirs, ours, strict=True)
    ratios = [_cost(other, unit, with_donor) / _cost(own, unit, with_donor) for other, own in pairs]
    mean, interval = Estimate.ratio(ratios)
    text = f"{mean:.2f}×"
    if interval:
        text += f" [{interval[0]:.2f}, {interval[1]:.2f}]"
    if _some_missed(theirs):
        return f"at least {text}"
    if _some_missed(ours):
        return f"at most {text}"
    return text


def _compared_with_each_reference(results: Results, arms: list[str]) -> dict[str, list[str]]:
    """By the named pairs, or by the baseline."""
    confirm = results.space.confirm
    compared = defaultdict(list)
    for arm, reference in confirm.pairs or [[arm, confirm.baseline or ""] for arm in arms]:
        if arm in arms and reference in arms:
            compared[reference].append(arm)
    return compared


def section(results: Results) -> Section | None:
    threshold = results.space.eval.threshold
    arms = list(results.summaries.get(on_test(STEPS_TO_THRESHOLD), {}))
    if not threshold or not arms:
        return None
    compared = _compared_with_each_reference(results, arms)
    baseline = next(iter(compared), None)

    figure = _figure(results, threshold, arms[: style.MOST_ARMS], baseline)
    tables = [_times_table(results, threshold, arms)]
    speed_ups = [_speed_up_table(results, own, reference) for reference, own in compared.items()]
    tables += [table for table in speed_ups if table.rows]

    note = "Each line is the mean over seeds, in a band from the lowest to the highest. "
    if baseline:
        note += f"Grey is {baseline}. "
    note += (
        "A run that never gets there counts as its whole budget, which makes a mean or a ratio a bound. A plateau is a "
        f"stretch above {_PLATEAU_FLOOR} and within a band of {_PLATEAU_BAND} that lasts a third of the way to the "
        "threshold."
    )
    findings = list(_findings(results, threshold, arms, baseline))
    return Section("threshold", f"Time to reach {threshold.value:g}", [note], figure, tables, findings=findings)


def _figure(results: Results, threshold: Threshold, arms: list[str], baseline: str | None) -> Figure:
    figure, plots = style.panels(len(arms), 2.0, columns=3 if len(arms) < 10 else 4, sharey=True)
    for axes, arm in zip(plots, arms, strict=True):
        if baseline and arm != baseline:
            style.band(axes, _curves(results, threshold, baseline), color=style.GREY)
        style.band(axes, _curves(results, threshold, arm), color=style.look(results, arm)["color"])
        axes.axhline(threshold.value, color="black", linestyle=":", linewidth=1)
        axes.set(title=style.label(arm), xlabel="step", xlim=(0, None), ylim=(-0.03, 1.03))
    figure.supylabel(threshold.metric, fontsize="medium")
    return figure


def _times_table(results: Results, threshold: Threshold, arms: list[str]) -> Table:
    rows = []
    for arm in arms:
        trials = results.standings[arm].scored
        reached = f"{_seeds_that_reached(trials)} of {len(trials)}"
        steps = summary_cell(results, on_test(STEPS_TO_THRESHOLD), arm)
        if _some_missed(trials):
            steps = f"at least {steps}"
        plateaus = f"{_seeds_with_plateau(results, threshold, arm)} of {len(trials)}"
        rows.append([arm, reached, steps, plateaus, summary_cell(results, threshold.metric, arm)])
    return Table(["arm", "seeds that got there", "steps [95%]", "seeds with a plateau", "score at the end"], rows)


def _has_donors(results: Results) -> bool:
    return any(arm.donors() for arm in results.space.arms.values())


def _speed_up_table(results: Results, arms: list[str], baseline: str) -> Table:
    """It has a row for each arm that is scored on the same problems as the baseline."""
    columns = {"in steps": ("steps", False), "in FLOPs": ("flops", False)}
    if _has_donors(results):
        columns["in steps, with the donor's"] = ("steps", True)
        columns["in FLOPs, with the donor's"] = ("flops", True)
    baseline_trials = results.standings[baseline].scored
    rows = []
    for arm in arms:
        if arm != baseline and results.problems(arm) == results.problems(baseline):
            trials = results.standings[arm].scored
            cells = [speed_up(baseline_trials, trials, unit, with_donor) for unit, with_donor in columns.values()]
            rows.append([arm, *cells])
    return Table(["arm", *columns], rows, f"Speed-up over {baseline} [95%]")


def _starts_past_threshold(results: Results, threshold: Threshold, arm: str) -> bool:
    first_scores = [curve[0][1] for curve in _curves(results, threshold, arm) if curve]
    return max(first_scores, default=0) >= threshold.value


def _findings(results: Results, threshold: Threshold, arms: list[str], baseline: str | None) -> Iterator[str]:
    if baseline and _has_donors(results):
        seeds = len(results.standings[baseline].scored)
        if _seeds_with_plateau(results, threshold, baseline) <= seeds / 2:
            yield (
                f"{baseline} does not stay on a plateau here, so a claim about what holds a model on one cannot be "
                "tested at this size."
            )

    short = [arm for arm in arms if _some_missed(results.standings[arm].scored)]
    if short:
        yield f"Some seeds never reach {threshold.value:g}, and count as their whole budget: {listed(short)}."

    early = [arm for arm in arms if _starts_past_threshold(results, threshold, arm)]
    if early:
        yield (
            f"Some seeds are past {threshold.value:g} at their first evaluation, so their time is only a rough guess; "
            f"a higher eval.times would measure it: {listed(early)}."
        )
