"""What it costs a family to reach the target, and how many times less than it costs another."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.schema import Confirm
from study.analysis.statistics import Estimate, mean_effects, stacked, standard_error
from study.analysis.verdicts import Finding, Pair, Verdict, verdicts
from study.record.entries import Study, Trial
from study.record.schedule import Schedule
from study.record.standings import standings
from study.training.scoring.by_example import telling_rise
from tasks.measures import Measure

Bound = Literal["at_least", "at_most", "unknown"] | None


class Point(NamedTuple):
    flops: float
    score: float
    arm: str = ""
    error: float = 0.0
    """The score's, from the test set."""
    effects: np.ndarray | None = None
    """What each example adds to the score."""
    trials: tuple[Trial, ...] = ()


class Cost(NamedTuple):
    flops: float
    bound: Bound = None
    """Set if the cost lies outside the ladder, at whose end it then counts."""
    arms: tuple[str, ...] = ()
    """Those at the budgets up to its own. It is read off the last two."""
    error: float = 0.0
    """Of its logarithm, from the test set."""
    effects: np.ndarray | None = None
    """What each example adds to its logarithm."""
    trials: tuple[Trial, ...] = ()
    """The confirm trials of the last of its arms."""


def cost_to_reach(target: float, curve: Sequence[Point], measure: Measure) -> Cost:
    """Where the best score so far first gets there, on straight lines in log FLOPs."""
    points = sorted(curve, key=lambda point: point.flops)
    arms = tuple(point.arm for point in points)
    first = next((n for n, point in enumerate(points) if measure.cost(point.score) <= measure.cost(target)), None)
    unmoved = None if points[0].effects is None else np.zeros_like(points[0].effects)
    if first is None:
        return Cost(points[-1].flops, "at_least", arms, effects=unmoved, trials=points[-1].trials)
    if first == 0:
        return Cost(points[0].flops, "at_most", arms[:1], effects=unmoved, trials=points[0].trials)
    after = points[first]
    before = min(points[:first], key=lambda point: measure.cost(point.score))._replace(flops=points[first - 1].flops)
    part = (target - before.score) / (after.score - before.score)
    flops = before.flops * (after.flops / before.flops) ** part

    # Other test examples would shift both scores, and so move the crossing along the line.
    error = (1 - part) * before.error + part * after.error
    slope = math.log(after.flops / before.flops) / telling_rise(after.score - before.score, error)
    both = stacked([before.effects, after.effects])
    effects = None if both is None else measure.cost(slope) * ((1 - part) * both[0] + part * both[1])
    return Cost(flops, None, arms[: first + 1], slope * error, effects, after.trials)


def costs_by_family(study: Study, trials: Collection[Trial]) -> dict[str, list[Cost]]:
    target = study.space.confirm.target
    if target is None:
        return {}
    measure = study.verdict_metric.measure
    curves = curves_by_family(study, trials)
    return {family: [cost_to_reach(target, curve, measure) for curve in own] for family, own in curves.items()}


def curves_by_family(study: Study, trials: Collection[Trial]) -> dict[str, list[list[Point]]]:
    """Of each repeat that has ended its climb, or has a score at every budget."""
    metric = study.verdict_metric

    def point(arm: str, confirming: list[Trial]) -> Point | None:
        scores = [trial.scores[metric.name] for trial in confirming if metric.name in trial.scores]
        if not scores:
            return None
        flops = fmean(trial.budget_flops for trial in confirming)
        error = fmean(map(standard_error, scores)) if metric.measure.sampled else 0
        return Point(flops, fmean(score.value for score in scores), arm, error, mean_effects(scores), tuple(confirming))

    found = {}
    for family, repeats in _rungs(study, trials).items():
        curves = [list(filter(None, itertools.starmap(point, rungs.items()))) for rungs in repeats]
        found[family] = [curve for curve in curves if curve]
    return found


def _rungs(study: Study, trials: Collection[Trial]) -> dict[str, list[dict[str, list[Trial]]]]:
    """For each family and repeat, the confirm trials by arm."""
    if study.space.confirm.span:
        climbs = Schedule(study, trials).climbs
        return {family: [climb.rungs for climb in own if not climb.waits_at] for family, own in climbs.items()}
    units = {row.arm: row.units for row in standings(study, trials)}
    found = {}
    for family in study.space.arms:
        arms = [arm_name(family, share) for share in (1.0, *study.space.ladder)]
        everywhere = [unit for unit in units[family] if all(unit in units[arm] for arm in arms)]
        found[family] = [{arm: units[arm][unit] for arm in arms} for unit in everywhere]
    return found


def log_costs(costs: Sequence[Cost]) -> Estimate:
    logs = [math.log(cost.flops) for cost in costs]
    return Estimate.with_error(logs, fmean(cost.error for cost in costs), stacked([cost.effects for cost in costs]))


@dataclass(frozen=True)
class Multiplier:
    family: str
    reference: str
    target: float
    flops: float
    """The geometric mean of the family's costs."""
    multiplier: float | None = None
    """The reference's cost over the family's."""
    low: float | None = None
    high: float | None = None
    bound: Bound = None
    p: float | None = None
    finding: Finding = "none"
    obstacle: str = ""
    searched_once: tuple[str, ...] = ()
    """The families for which one search's winners stand."""
    outside: Bound = None
    """Set if all costs of both lie on this one side of the ladder. There is then no multiplier."""


def outside_the_ladder(costs: Sequence[Cost]) -> Bound:
    """The side on which all of them lie, if they do."""
    bounds = {cost.bound for cost in costs}
    return bounds.pop() if len(bounds) == 1 else None


def _bound(family: Sequence[Cost], reference: Sequence[Cost]) -> Bound:
    """That of the reference's cost over the family's."""
    opposite: dict[Bound, Bound] = {"at_least": "at_most", "at_most": "at_least"}
    bounds = {cost.bound for cost in reference if cost.bound} | {opposite[cost.bound] for cost in family if cost.bound}
    if len(bounds) > 1:
        return "unknown"
    return bounds.pop() if bounds else None


def multipliers(
    costs: Mapping[str, Sequence[Cost]],
    confirm: Confirm,
    looks: Callable[[Pair], int] = lambda _: 1,
    obstacle: Callable[[Pair], str] = lambda _: "",
) -> list[Multiplier]:
    """From each family's cost in each repeat. They are one more set of comparisons, on the logarithms."""
    target = confirm.target or 0.0
    logs = {family: log_costs(own) for family, own in costs.items() if own}

    def multiplier(verdict: Verdict) -> Multiplier:
        family = verdict.arm
        reference = verdict.reference
        about = (family, reference, target, math.exp(logs[family].mean))
        bound = _bound(costs[family], costs[reference])
        if outside := outside_the_ladder([*costs[family], *costs[reference]]):
            return Multiplier(*about, bound=bound, outside=outside)
        if verdict.withheld:
            return Multiplier(*about, obstacle=verdict.obstacle)
        ratio = math.exp(logs[reference].mean - logs[family].mean)
        if verdict.low is None or verdict.high is None:
            return Multiplier(*about, ratio, bound=bound, obstacle=verdict.obstacle)
        # A bound supports only the claim that it points towards.
        supported = bound in (None, "at_least" if verdict.better else "at_most")
        finding = verdict.finding if supported else "unclear"
        return Multiplier(*about, ratio, math.exp(-verdict.high), math.exp(-verdict.low), bound, verdict.p, finding)

    without_margin = confirm.model_copy(update={"margin": None})  # which is in the metric's units
    return [multiplier(verdict) for verdict in verdicts(logs, without_margin, True, looks, obstacle)]
