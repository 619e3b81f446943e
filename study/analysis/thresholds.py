"""The report's section on how long the arms take to reach `eval.threshold`."""

from collections.abc import Sequence

from study.analysis import style
from study.analysis.answer import listed
from study.analysis.results import Results
from study.analysis.section import Section, Table
from study.analysis.statistics import Estimate
from study.record.entries import Trial

# A plateau: the score is off the floor, and yet moves this little, for this share of the way to the threshold.
_FLOOR, _BAND, _SHARE, _EVALUATIONS = 0.2, 0.1, 1 / 3, 3


def plateau(curve: Sequence[tuple[float, float]], threshold: float) -> tuple[float, float] | None:
    """The first and last step of the longest one in a curve of (step, score), if it has one."""
    before = next((index for index, (_, value) in enumerate(curve) if value >= threshold), len(curve))
    spans = []
    for start in range(before):
        low = high = curve[start][1]
        for end in range(start, before):
            low, high = min(low, curve[end][1]), max(high, curve[end][1])
            if low < _FLOOR or high - low > _BAND:
                break
            if end - start + 1 >= _EVALUATIONS:
                spans.append((curve[start][0], curve[end][0]))
    longest = max(spans, key=lambda span: span[1] - span[0], default=None)
    whole = curve[min(before, len(curve) - 1)][0] if curve else 0
    return longest if longest and longest[1] - longest[0] >= _SHARE * whole else None


def plateaus(results: Results, arm: str) -> int:
    """How many of the arm's seeds sit on one."""
    threshold = results.space.eval.threshold
    curves = (results.curve(trial, threshold.metric) for trial in results.standings[arm].scored if threshold)
    return sum(bool(threshold and plateau(curve, threshold.value)) for curve in curves)


def reached(trials: list[Trial]) -> int:
    return sum(trial.scores["test/threshold_reached"].value == 1 for trial in trials)


def _cost(trial: Trial, unit: str, with_donor: bool) -> float:
    donor = trial.scores.get(f"test/donor_{unit}")
    return trial.scores[f"test/{unit}_to_threshold"].value + (donor.value if donor and with_donor else 0)


def speed_up(baseline: list[Trial], trials: list[Trial], unit: str, with_donor: bool) -> str:
    """The geometric mean of the ratios, seed by seed. A run that never got there makes it a bound."""
    by_seed = {trial.seed: trial for trial in baseline}
    pairs = [(by_seed[trial.seed], trial) for trial in trials if trial.seed in by_seed]
    slow, fast = (reached([pair[side] for pair in pairs]) < len(pairs) for side in (0, 1))
    if not pairs or (slow and fast):
        return "unknown"
    mean, interval = Estimate.ratio([_cost(a, unit, with_donor) / _cost(b, unit, with_donor) for a, b in pairs])
    spread = f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else ""
    return f"{'at least ' * slow}{'at most ' * fast}{mean:.2f}×{spread}"


def section(results: Results) -> Section | None:
    threshold, steps = results.space.eval.threshold, results.summaries.get("test/steps_to_threshold")
    if not threshold or not steps:
        return None
    trials = {arm: results.standings[arm].scored for arm in steps}
    baseline = results.space.confirm.baseline if results.space.confirm.baseline in trials else None
    shown = list(trials)[: style.MOST_ARMS]
    figure, plots = style.panels(len(shown), 2.0, columns=3 if len(shown) < 10 else 4, sharey=True)
    for axes, arm in zip(plots, shown, strict=True):
        if baseline and arm != baseline:
            style.band(axes, [results.curve(trial, threshold.metric) for trial in trials[baseline]], color=style.GREY)
        curves = [results.curve(trial, threshold.metric) for trial in trials[arm]]
        style.band(axes, curves, color=style.look(results, arm)["color"])
        axes.axhline(threshold.value, color="black", linestyle=":", linewidth=1)
        axes.set(title=style.label(arm), xlabel="step", xlim=(0, None), ylim=(-0.03, 1.03))
    figure.supylabel(threshold.metric, fontsize="medium")

    times = [
        [arm, f"{reached(own)} of {len(own)}", "at least " * (reached(own) < len(own)) + str(steps[arm]),
         f"{plateaus(results, arm)} of {len(own)}", str(results.summaries[threshold.metric].get(arm, "-"))]
        for arm, own in trials.items()
    ]  # fmt: skip
    tables = [Table(["arm", "seeds that got there", "steps [95%]", "seeds with a plateau", "score at the end"], times)]
    notes = [
        f"Each line is the mean over seeds, in a band from the lowest to the highest. "
        f"{f'Grey is {baseline}. ' * bool(baseline)}"
        "A run that never gets there counts as its whole budget, which makes a mean or a ratio a bound. A plateau is a "
        f"stretch above {_FLOOR} and within a band of {_BAND} that lasts a third of the way to the threshold."
    ]
    findings = []
    if baseline:
        alike = [arm for arm in trials if arm != baseline and results.exam(arm) == results.exam(baseline)]
        borrowing = any(arm.donors() for arm in results.space.arms.values())
        kinds = [(unit, donor) for donor in (False, True)[: 1 + borrowing] for unit in ("steps", "flops")]
        ratios = [[arm, *(speed_up(trials[baseline], trials[arm], *kind) for kind in kinds)] for arm in alike]
        header = ["arm", "in steps", "in FLOPs", "in steps, with the donor's", "in FLOPs, with the donor's"]
        tables += [Table(header[: 1 + len(kinds)], ratios, f"Speed-up over {baseline} [95%]")] * bool(ratios)
        if borrowing and 2 * plateaus(results, baseline) <= len(trials[baseline]):
            findings.append(
                f"{baseline} does not sit on a plateau here, so a claim about what holds a model on one cannot be "
                "tested at this size."
            )
    if short := [arm for arm, own in trials.items() if reached(own) < len(own)]:
        findings.append(
            f"Some seeds never reach {threshold.value:g}, and count as their whole budget: {listed(short)}."
        )
    firsts = {
        arm: [value for trial in own for _, value in results.curve(trial, threshold.metric)[:1]]
        for arm, own in trials.items()
    }
    if early := [arm for arm, values in firsts.items() if max(values, default=0) >= threshold.value]:
        findings.append(
            f"Some seeds are past {threshold.value:g} at their first evaluation, so their time is only a rough guess; "
            f"a higher eval.times would measure it: {listed(early)}."
        )
    return Section("threshold", f"Time to reach {threshold.value:g}", notes, figure, tables, findings=findings)
