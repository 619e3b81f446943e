"""What it costs a family to reach the target, and how many times less than it costs another."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from search_spaces.spec.schema import Confirm
from study.analysis.statistics import Estimate
from study.analysis.verdicts import Finding, Pair, Verdict, verdicts
from tasks.measures import Measure

Bound = Literal["at_least", "at_most", "unknown"] | None


class Point(NamedTuple):
    flops: float
    score: float


class Cost(NamedTuple):
    flops: float
    bound: Bound = None
    """Set if the cost lies outside the ladder, at whose end it then counts."""


def cost_to_reach(target: float, curve: Sequence[Point], measure: Measure) -> Cost:
    """Where the best score so far first gets there, on straight lines in log FLOPs."""
    best_before: Point | None = None
    for flops, score in sorted(curve):
        if measure.cost(score) <= measure.cost(target):
            if best_before is None:
                return Cost(flops, "at_most")
            part = (target - best_before.score) / (score - best_before.score)
            return Cost(best_before.flops * (flops / best_before.flops) ** part)
        best_score = min(score, best_before.score, key=measure.cost) if best_before else score
        best_before = Point(flops, best_score)
    return Cost(max(curve).flops, "at_least")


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
    logs = {family: Estimate.exact([math.log(cost.flops) for cost in own]) for family, own in costs.items() if own}

    def multiplier(verdict: Verdict) -> Multiplier:
        family = verdict.arm
        reference = verdict.reference
        about = (family, reference, target, math.exp(logs[family].mean))
        bound = _bound(costs[family], costs[reference])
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
