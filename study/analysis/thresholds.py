"""How long the arms take to reach `eval.threshold`, and whether they sit on a plateau before that."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.metrics import (
    DONOR_FLOPS,
    DONOR_STEPS,
    FLOPS_TO_THRESHOLD,
    STEPS_TO_THRESHOLD,
    THRESHOLD_REACHED,
    on_test,
)
from search_spaces.spec.schema import Threshold
from study.analysis.results import Results
from study.analysis.scaling import Bound
from study.analysis.statistics import Estimate, standard_error
from study.record.entries import Trial

# On a plateau the score is at least the floor, and varies by no more than the band.
PLATEAU_FLOOR = 0.2
PLATEAU_BAND = 0.1
# A plateau lasts for at least this share of the steps to the threshold, and for at least this many evaluations.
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
            if low < PLATEAU_FLOOR or high - low > PLATEAU_BAND:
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
    steps_to_threshold, _ = curve[min(crossing, len(curve) - 1)]
    if last - first < _PLATEAU_SHARE * steps_to_threshold:
        return None
    return first, last


def curves(results: Results, threshold: Threshold, arm: str) -> list[Curve]:
    """The learning curve of the threshold's metric, for each of the arm's scored trials."""
    return [results.curve(trial, threshold.metric) for trial in results.standings[arm].scored]


def seeds_with_plateau(results: Results, threshold: Threshold, arm: str) -> int:
    return sum(plateau(curve, threshold.value) is not None for curve in curves(results, threshold, arm))


def seeds_that_reached(trials: list[Trial]) -> int:
    return sum(trial.scores[on_test(THRESHOLD_REACHED)].value == 1 for trial in trials)


def some_missed(trials: list[Trial]) -> bool:
    """Whether any of the trials never reached the threshold."""
    return seeds_that_reached(trials) < len(trials)


def _cost(trial: Trial, unit: str, with_donor: bool) -> float:
    """The trial's `steps` or `flops` to the threshold. `with_donor` adds what its borrowed weights cost to train."""
    cost = trial.scores[_OWN_COST[unit]].value
    if with_donor and _DONOR_COST[unit] in trial.scores:
        cost += trial.scores[_DONOR_COST[unit]].value
    return cost


class SpeedUp(NamedTuple):
    """How many times faster an arm reaches the threshold than its baseline does."""

    ratio: float
    interval: tuple[float, float] | None
    bound: Bound


def speed_up(baseline: list[Trial], trials: list[Trial], unit: str, with_donor: bool) -> SpeedUp | None:
    """The geometric mean, over the seeds that both arms have, of the baseline's cost divided by the trial's.

    `unit` is "steps" or "flops". `with_donor` adds the cost of borrowed weights. A run that never reached the threshold
    makes the result a bound. Returns None if both arms have such a run, or if they share no seed.
    """
    baseline_by_seed = {trial.seed: trial for trial in baseline}
    ours = [trial for trial in trials if trial.seed in baseline_by_seed]
    theirs = [baseline_by_seed[trial.seed] for trial in ours]
    if not ours or (some_missed(ours) and some_missed(theirs)):
        return None
    bound: Bound = None
    if some_missed(theirs):
        bound = "at_least"
    elif some_missed(ours):
        bound = "at_most"

    def cost(trial: Trial) -> float:
        return _cost(trial, unit, with_donor)

    def relative_error(side: list[Trial]) -> float:
        return fmean(standard_error(trial.scores[_OWN_COST[unit]]) / cost(trial) for trial in side)

    ratios = [cost(reference) / cost(trial) for reference, trial in zip(theirs, ours, strict=True)]
    ratio, interval = Estimate.ratio(ratios, math.hypot(relative_error(theirs), relative_error(ours)))
    return SpeedUp(ratio, interval, bound)


def starts_past_threshold(results: Results, threshold: Threshold, arm: str) -> bool:
    """Whether any of the arm's runs has reached the threshold by its first evaluation."""
    first_scores = [curve[0][1] for curve in curves(results, threshold, arm) if curve]
    return max(first_scores, default=0) >= threshold.value


def compared_with_each_reference(results: Results, arms: list[str]) -> dict[str, list[str]]:
    """For each reference arm, the `arms` that are compared with it, by `confirm.pairs` or else `confirm.baseline`."""
    confirm = results.space.confirm
    compared = defaultdict(list)
    for arm, reference in confirm.pairs or [[arm, confirm.baseline or ""] for arm in arms]:
        if arm in arms and reference in arms:
            compared[reference].append(arm)
    return compared


def has_donors(results: Results) -> bool:
    """Whether any arm borrows weights from another."""
    return any(arm.donors() for arm in results.space.arms.values())
