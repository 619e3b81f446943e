"""How wide a study's intervals are, which family's repeat would narrow them, and what narrower ones would cost.

A study can ask for a width in two ways, each called an aim: `confirm.span` limits the intervals of multipliers, and
`confirm.width` limits the intervals of differences in score.

Nothing here looks at the size of a difference or at a p-value. So the rule for stopping does not bias the findings.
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
    """The width of one comparison's interval. For a multiplier, the interval is that of its logarithm."""

    pair: Pair
    difference: Difference
    now: float
    """The width with the runs so far."""

    @property
    def units(self) -> dict[str, int]:
        """Each family's number of independent runs. A deterministic family is left out, as more runs add nothing."""
        sides = (self.difference.first, self.difference.second)
        return {family: len(side.values) for family, side in zip(self.pair, sides, strict=True) if not side.exact}

    def with_units(self, units: Mapping[str, int]) -> float:
        """The width to expect once each family has this many runs, at the level of a study that stops by itself."""
        counts = [max(self.units[family], units[family]) if family in self.units else 1 for family in self.pair]
        return self.difference.width_with(counts, FIRST_LOOK)


def as_asked(aim: Aim, width: float) -> float:
    """A width in the unit of its setting: `high / low` for `confirm.span`, and `high - low` for `confirm.width`."""
    return math.exp(width) if aim == "span" else width


def asked_of(study: Study) -> dict[Aim, float]:
    """The interval widths that the space asks for, by aim. A span is given as its logarithm."""
    confirm = study.space.confirm
    asked: dict[Aim, float | None] = {"span": confirm.span and math.log(confirm.span), "width": confirm.width}
    return {aim: width for aim, width in asked.items() if width}


def widths(study: Study, trials: Collection[Trial], aim: Aim) -> list[Width]:
    """The width of each planned comparison that has enough runs for an interval."""
    estimates = estimates_for(aim, study, trials)
    found = []
    for pair in planned_pairs(list(study.space.arms), study.space.confirm):
        if all(family in estimates and estimates[family].has_an_error for family in pair):
            difference = Difference.between(estimates[pair.arm], estimates[pair.reference])
            low, high = difference.interval(interval_alpha(study.space.confirm))
            found.append(Width(pair, difference, high - low))
    return found


def estimates_for(aim: Aim, study: Study, trials: Collection[Trial]) -> dict[str, Estimate]:
    """Each family's estimate: of its log cost for the aim `span`, and of its score at the full budget for `width`."""
    if aim == "span":
        return {family: log_costs(costs) for family, costs in costs_by_family(study, trials).items() if costs}
    metric = study.verdict_metric
    found = {}
    for row in standings(study, trials):
        if row.share == 1 and row.scored and all(metric.name in trial.scores for trial in row.scored):
            units = [[trial.scores[metric.name] for trial in unit] for unit in row.units.values()]
            found[row.arm] = Estimate.of(metric.measure, units, row.exact)
    return found


def next_repeat(study: Study, trials: Collection[Trial], is_busy: bool) -> tuple[Aim, str] | None:
    """The aim and the family that should get the next repeat, or None if no further repeat is due.

    Of the families whose interval is too wide, the one that has spent the fewest FLOPs is chosen. `is_busy` says that
    trials are still running. Repeats that are under way then count as if they had ended like the finished ones.
    """
    space = study.space
    candidates: dict[tuple[Aim, str], float] = {}  # by aim and family: its begun repeats divided by its finished ones
    for aim, asked in asked_of(study).items():
        for width in widths(study, trials, aim):
            begun = {family: repeats_for(study, aim, family) for family in width.pair}
            if is_busy and min(width.units.values(), default=0) < space.first_repeats:
                continue
            if width.with_units(begun if is_busy else width.units) > asked:
                below_the_limit = (family for family in width.units if begun[family] < space.most_repeats)
                candidates |= {(aim, family): begun[family] / width.units[family] for family in below_the_limit}
    if not candidates:
        return None
    spent = _spent(study, trials)
    return min(candidates, key=lambda need: spent[need[1]] * candidates[need])


def _spent(study: Study, trials: Collection[Trial]) -> dict[str, float]:
    """The FLOPs that each family's valid trials have spent."""
    contenders = study.contenders
    spent = dict.fromkeys(study.space.arms, 0.0)
    for trial in trials:
        if not trial.superseded and trial.arm in contenders:
            spent[contenders[trial.arm].family] += trial.flops
    return spent


def runs_needed(study: Study, trials: Collection[Trial], aim: Aim, asked: float, most: int) -> dict[str, int]:
    """How many runs each family needs in all, up to `most`, for every interval to be no wider than `asked`.

    Runs are added one by one, as `next_repeat` would add them.
    """
    current = widths(study, trials, aim)
    units = {family: count for width in current for family, count in width.units.items()}
    spent = _spent(study, trials)
    flops_per_run = {family: spent[family] / count for family, count in units.items()}
    while True:
        too_wide = [width for width in current if width.with_units(units) > asked]
        candidates = [family for width in too_wide for family in width.units if units[family] < most]
        if not candidates:
            return units
        cheapest = min(candidates, key=lambda family: units[family] * flops_per_run[family])
        units[cheapest] += 1
