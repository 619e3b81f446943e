"""How wide a study's intervals are, which family's repeat would narrow them, and what narrower ones would cost.

Nothing here looks at a difference or a p, so that when a study stops says nothing of what it finds.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from study.analysis.scaling import costs_by_family, log_costs
from study.analysis.statistics import FIRST_LOOK, Difference, Estimate
from study.analysis.verdicts import Pair, interval_alpha, planned_pairs
from study.record.entries import Aim, Study, Trial
from study.record.schedule import repeats_for
from study.record.standings import standings


class Width(NamedTuple):
    """That of one comparison's interval. A multiplier's is that of its logarithm."""

    pair: Pair
    difference: Difference
    now: float

    @property
    def units(self) -> dict[str, int]:
        """The units of each family that further runs would add to."""
        sides = (self.difference.first, self.difference.second)
        return {family: len(side.values) for family, side in zip(self.pair, sides, strict=True) if not side.exact}

    def with_units(self, units: Mapping[str, int]) -> float:
        """The width to expect in a study that settles, once the families have this many."""
        counts = [max(self.units[family], units[family]) if family in self.units else 1 for family in self.pair]
        return self.difference.width_with(counts, FIRST_LOOK)


def as_asked(aim: Aim, width: float) -> float:
    """In the terms of `confirm.span` or `confirm.width`."""
    return math.exp(width) if aim == "span" else width


def asked_of(study: Study) -> dict[Aim, float]:
    """The widths that the space asks for."""
    confirm = study.space.confirm
    asked: dict[Aim, float | None] = {"span": confirm.span and math.log(confirm.span), "width": confirm.width}
    return {aim: width for aim, width in asked.items() if width}


def widths(study: Study, trials: Collection[Trial], aim: Aim) -> list[Width]:
    """Of the comparisons that have an interval."""
    estimates = estimates_for(aim, study, trials)
    found = []
    for pair in planned_pairs(list(study.space.arms), study.space.confirm):
        if all(family in estimates and estimates[family].has_an_error for family in pair):
            difference = Difference.between(estimates[pair.arm], estimates[pair.reference])
            low, high = difference.interval(interval_alpha(study.space.confirm))
            found.append(Width(pair, difference, high - low))
    return found


def estimates_for(aim: Aim, study: Study, trials: Collection[Trial]) -> dict[str, Estimate]:
    """Of each family's log cost, or of its score at the full budget."""
    if aim == "span":
        return {family: log_costs(costs) for family, costs in costs_by_family(study, trials).items() if costs}
    metric = study.verdict_metric
    found = {}
    for row in standings(study, trials):
        if row.share == 1 and row.scored and all(metric.name in trial.scores for trial in row.scored):
            units = [[trial.scores[metric.name] for trial in own] for own in row.units.values()]
            found[row.arm] = Estimate.of(metric.measure, units, row.exact)
    return found


def next_repeat(study: Study, trials: Collection[Trial], is_busy: bool) -> tuple[Aim, str] | None:
    """The family that has spent least, among those in an interval that is too wide.

    While the study `is_busy`, the repeats that are under way count as if they had ended like the others.
    """
    space = study.space
    wanting: dict[tuple[Aim, str], float] = {}  # how many times more repeats it has begun than ended
    for aim, asked in asked_of(study).items():
        for width in widths(study, trials, aim):
            begun = {family: repeats_for(study, aim, family) for family in width.pair}
            if is_busy and min(width.units.values(), default=0) < space.first_repeats:
                continue
            if width.with_units(begun if is_busy else width.units) > asked:
                open_families = (family for family in width.units if begun[family] < space.most_repeats)
                wanting |= {(aim, family): begun[family] / width.units[family] for family in open_families}
    if not wanting:
        return None
    spent = _spent(study, trials)
    return min(wanting, key=lambda need: spent[need[1]] * wanting[need])


def _spent(study: Study, trials: Collection[Trial]) -> dict[str, float]:
    """In FLOPs, by family."""
    contenders = study.contenders
    spent = dict.fromkeys(study.space.arms, 0.0)
    for trial in trials:
        if not trial.superseded and trial.arm in contenders:
            spent[contenders[trial.arm].family] += trial.flops
    return spent


def runs_needed(study: Study, trials: Collection[Trial], aim: Aim, asked: float, most: int) -> dict[str, int]:
    """How many runs each family needs in all, up to `most`, for every interval to have this width."""
    current = widths(study, trials, aim)
    units = {family: count for width in current for family, count in width.units.items()}
    spent = _spent(study, trials)
    a_run = {family: spent[family] / count for family, count in units.items()}
    while families := [
        family for width in current if width.with_units(units) > asked for family in width.units if units[family] < most
    ]:
        units[min(families, key=lambda family: units[family] * a_run[family])] += 1
    return units
