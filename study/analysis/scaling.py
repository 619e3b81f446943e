"""What it costs a family to reach `confirm.target`, and multipliers: the ratios of two families' costs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.schema import Confirm
from study.analysis.statistics import Estimate, mean_effects, stacked, standard_error
from study.analysis.verdicts import Conclusion, Pair, Verdict, verdicts
from study.record.entries import Study, Trial
from study.record.schedule import Schedule
from study.record.standings import standings
from study.training.scoring.by_example import telling_rise
from tasks.measures import Measure

Bound = Literal["at_least", "at_most", "unknown"] | None
"""How the true value relates to a reported one. None means that the reported value is an estimate, not a bound."""


class Point(NamedTuple):
    """One repeat's score at one budget."""

    flops: float
    score: float
    arm: str = ""
    error: float = 0.0
    """The standard error that the finite test set gives the score."""
    effects: np.ndarray | None = None
    """[examples]: each test example's deviation from the score, if that is known."""
    trials: tuple[Trial, ...] = ()


class Cost(NamedTuple):
    """The training FLOPs that one repeat needs to reach the target."""

    flops: float
    bound: Bound = None
    """Set if the true cost lies beyond an end of the ladder. `flops` is then the budget at that end."""
    arms: tuple[str, ...] = ()
    """The arms from the lowest budget up to the first that reaches the target. The cost lies between the last two."""
    error: float = 0.0
    """The standard error that the finite test set gives log(flops)."""
    effects: np.ndarray | None = None
    """[examples]: each test example's effect on log(flops), if that is known."""
    trials: tuple[Trial, ...] = ()
    """The confirm trials of the last of `arms`."""


def cost_to_reach(target: float, curve: Sequence[Point], measure: Measure) -> Cost:
    """The FLOPs at which a repeat's best score so far first reaches the target.

    Between two budgets, the score is interpolated linearly in log FLOPs. For example, with an accuracy of 0.8 at 1e9
    FLOPs and 1.0 at 4e9, a target of 0.9 costs 2e9.
    """
    points = sorted(curve, key=lambda point: point.flops)
    arms = tuple(point.arm for point in points)
    reached = [measure.cost(point.score) <= measure.cost(target) for point in points]
    no_effects = None if points[0].effects is None else np.zeros_like(points[0].effects)
    if not any(reached):
        return Cost(points[-1].flops, "at_least", arms, effects=no_effects, trials=points[-1].trials)
    first = reached.index(True)
    if first == 0:
        return Cost(points[0].flops, "at_most", arms[:1], effects=no_effects, trials=points[0].trials)
    after = points[first]
    best_so_far = min(points[:first], key=lambda point: measure.cost(point.score))
    before = best_so_far._replace(flops=points[first - 1].flops)
    fraction = (target - before.score) / (after.score - before.score)
    flops = before.flops * (after.flops / before.flops) ** fraction

    # Other test examples would shift both scores, and so move the crossing along the line.
    error = (1 - fraction) * before.error + fraction * after.error
    slope = math.log(after.flops / before.flops) / telling_rise(after.score - before.score, error)
    both = stacked([before.effects, after.effects])  # [2, examples]
    effects = None if both is None else measure.cost(slope) * ((1 - fraction) * both[0] + fraction * both[1])
    return Cost(flops, None, arms[: first + 1], slope * error, effects, after.trials)


def costs_by_family(study: Study, trials: Collection[Trial]) -> dict[str, list[Cost]]:
    """For each family, the cost of each of its repeats. Empty if the space sets no target."""
    target = study.space.confirm.target
    if target is None:
        return {}
    measure = study.verdict_metric.measure
    curves = curves_by_family(study, trials)
    return {family: [cost_to_reach(target, curve, measure) for curve in curves[family]] for family in curves}


def curves_by_family(study: Study, trials: Collection[Trial]) -> dict[str, list[list[Point]]]:
    """For each family, each repeat's scores along the ladder.

    A repeat is included once it has finished its climb, or without `confirm.span`, once it has a score at every budget.
    """
    metric = study.verdict_metric

    def point_at(arm: str, confirming: list[Trial]) -> Point | None:
        scores = [trial.scores[metric.name] for trial in confirming if metric.name in trial.scores]
        if not scores:
            return None
        flops = fmean(trial.budget_flops for trial in confirming)
        error = fmean(map(standard_error, scores)) if metric.measure.sampled else 0
        return Point(flops, fmean(score.value for score in scores), arm, error, mean_effects(scores), tuple(confirming))

    found: dict[str, list[list[Point]]] = {}
    for family, repeats in _trials_by_repeat(study, trials).items():
        found[family] = []
        for trials_by_arm in repeats:
            points = [point_at(arm, confirming) for arm, confirming in trials_by_arm.items()]
            if curve := [point for point in points if point]:
                found[family].append(curve)
    return found


def _trials_by_repeat(study: Study, trials: Collection[Trial]) -> dict[str, list[dict[str, list[Trial]]]]:
    """For each family and each of its complete repeats, the confirm trials by arm."""
    if study.space.confirm.span:
        climbs = Schedule(study, trials).climbs
        return {family: [climb.rungs for climb in climbs[family] if not climb.waits_at] for family in climbs}
    units = {row.arm: row.units for row in standings(study, trials)}
    found = {}
    for family in study.space.arms:
        arms = [arm_name(family, share) for share in (1.0, *study.space.ladder)]
        at_every_budget = [unit for unit in units[family] if all(unit in units[arm] for arm in arms)]
        found[family] = [{arm: units[arm][unit] for arm in arms} for unit in at_every_budget]
    return found


def log_costs(costs: Sequence[Cost]) -> Estimate:
    """The estimate of a family's mean log cost, with each repeat as one independent unit."""
    logs = [math.log(cost.flops) for cost in costs]
    return Estimate.with_error(logs, fmean(cost.error for cost in costs), stacked([cost.effects for cost in costs]))


@dataclass(frozen=True)
class Multiplier:
    """How many times fewer FLOPs a family needs to reach the target than its reference does."""

    family: str
    reference: str
    target: float
    flops: float
    """The geometric mean of the family's costs."""
    multiplier: float | None = None
    """The reference's cost divided by the family's, so above 1 the family is cheaper."""
    low: float | None = None
    high: float | None = None
    bound: Bound = None
    """Set if some costs lie outside the ladder, which makes the multiplier a bound."""
    p: float | None = None
    finding: Conclusion = "none"
    obstacle: str = ""
    """Why there is no verdict, if there is none."""
    searched_once: tuple[str, ...] = ()
    """The families that rest on a single search."""
    outside: Bound = None
    """Set if all costs of both families lie beyond the same end of the ladder. There is then no multiplier."""


def outside_the_ladder(costs: Sequence[Cost]) -> Bound:
    """The bound that all these costs share, or None unless all lie beyond the same end of the ladder."""
    bounds = {cost.bound for cost in costs}
    return bounds.pop() if len(bounds) == 1 else None


def _ratio_bound(family: Sequence[Cost], reference: Sequence[Cost]) -> Bound:
    """What kind of bound the ratio of the reference's cost to the family's is. `unknown` if their bounds conflict."""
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
    """Compares the families' costs. `costs` has, for each family, the cost of each repeat.

    The logarithms of the costs are tested like scores, as a set of comparisons with its own 5% error rate. `looks` and
    `obstacle` are passed on to `verdicts`.
    """
    target = confirm.target or 0.0
    logs = {family: log_costs(repeats) for family, repeats in costs.items() if repeats}

    def multiplier(verdict: Verdict) -> Multiplier:
        family = verdict.arm
        reference = verdict.reference
        common = (family, reference, target, math.exp(logs[family].mean))
        bound = _ratio_bound(costs[family], costs[reference])
        if outside := outside_the_ladder([*costs[family], *costs[reference]]):
            return Multiplier(*common, bound=bound, outside=outside)
        if verdict.withheld:
            return Multiplier(*common, obstacle=verdict.obstacle)
        ratio = math.exp(logs[reference].mean - logs[family].mean)
        if verdict.low is None or verdict.high is None:
            return Multiplier(*common, ratio, bound=bound, obstacle=verdict.obstacle)
        # "At least 2 times" can show that the family is cheaper, but not that it costs more. "At most" is the reverse.
        supported = bound in (None, "at_least" if verdict.better else "at_most")
        finding = verdict.finding if supported else "unclear"
        # The verdict is on log(family / reference), and the multiplier is the inverse ratio.
        low, high = math.exp(-verdict.high), math.exp(-verdict.low)
        return Multiplier(*common, ratio, low, high, bound, verdict.p, finding)

    without_margin = confirm.model_copy(update={"margin": None})  # The margin is in the metric's units, not FLOPs.
    on_the_logs = verdicts(logs, without_margin, minimize=True, looks=looks, obstacle=obstacle)
    return [multiplier(verdict) for verdict in on_the_logs]
