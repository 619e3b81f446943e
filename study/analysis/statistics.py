"""Intervals and tests over independent units: an arm's searches if it has several, and else its seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtr, stdtrit

from study.training.interface import Score
from tasks.measures import Measure

ALPHA = 0.05
_FIRST_LOOK = 0.04
_UNBOUNDED = (-math.inf, math.inf)
_Z = 1.959963984540054

Interval = tuple[float, float]


def wilson(share: float, examples: int) -> Interval:
    """The 95% interval of a proportion. Unlike the normal one, it has a width at 0 and at 1."""
    middle = (share + _Z**2 / (2 * examples)) / (1 + _Z**2 / examples)
    half = _Z * math.sqrt(share * (1 - share) / examples + _Z**2 / (4 * examples**2)) / (1 + _Z**2 / examples)
    return middle - half, middle + half


def clopper_pearson(successes: int, tries: int) -> Interval:
    """The exact 95% interval of a chance."""
    failures = tries - successes
    low = betaincinv(successes, failures + 1, ALPHA / 2) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - ALPHA / 2) if failures else 1
    return float(low), float(high)


@dataclass(frozen=True)
class Estimate:
    values: tuple[float, ...]
    """One for each unit."""
    sampling: Interval
    """The interval that the finite test set alone would give."""
    limits: Interval = _UNBOUNDED
    """Those of the metric itself."""

    @classmethod
    def exact(cls, values: Sequence[float], limits: Interval = _UNBOUNDED) -> "Estimate":
        """Of values that no test set adds an error to."""
        return cls(tuple(values), (fmean(values), fmean(values)), limits)

    @classmethod
    def of(cls, measure: Measure, units: Sequence[Sequence[Score]]) -> "Estimate":
        """A unit's value is the mean of its scores."""
        values = tuple(fmean(score.value for score in unit) for unit in units)
        scores = [score for unit in units for score in unit]
        mean = fmean(values)
        low, high = measure.bounds
        if not low <= min(values) <= max(values) <= high:  # as an accuracy in percent is not
            low, high = _UNBOUNDED
        if not measure.sampled:
            return cls.exact(values, (low, high))
        examples = min(score.examples for score in scores)
        if (low, high) == (0, 1):
            return cls(values, wilson(mean, examples), (low, high))
        half = _Z * fmean(score.deviation for score in scores) / math.sqrt(examples)
        if math.isfinite(high - low):  # examples that all agree do not show that every other would
            half = max(half, wilson(0, examples)[1] * (high - low) / 2)
        return cls(values, (mean - half, mean + half), (low, high))

    @classmethod
    def ratio(cls, ratios: Sequence[float]) -> tuple[float, Interval | None]:
        """Their geometric mean, and its interval."""
        logs = cls.exact([math.log(ratio) for ratio in ratios])
        interval = logs.interval
        return math.exp(logs.mean), (math.exp(interval[0]), math.exp(interval[1])) if interval else None

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def interval(self) -> Interval | None:
        """At 95%: Student's over the units, and the test set's, added in squares. One unit gives none."""
        if len(self.values) < 2:
            return None
        half = float(stdtrit(len(self.values) - 1, 1 - ALPHA / 2)) * math.sqrt(self.unit_variance)
        low = self.mean - math.hypot(half, self.mean - self.sampling[0])
        high = self.mean + math.hypot(half, self.sampling[1] - self.mean)
        return max(low, self.limits[0]), min(high, self.limits[1])

    @cached_property
    def unit_variance(self) -> float:
        """Of the mean, from the luck of the units. Equal values give exactly 0."""
        return float(np.var(np.subtract(self.values, self.values[0]), ddof=1)) / len(self.values)

    @property
    def test_set_variance(self) -> float:
        """Of the mean. The units share their test examples, so more of them do not lower it."""
        return ((self.sampling[1] - self.sampling[0]) / (2 * _Z)) ** 2


class Difference(NamedTuple):
    """One estimate's mean less another's, by Welch's method. Each needs two units."""

    value: float
    error: float
    freedom: float
    least_p: float

    @classmethod
    def between(cls, first: Estimate, second: Estimate) -> "Difference":
        sides = (first, second)
        counts = [len(side.values) for side in sides]
        by_units = sum(side.unit_variance for side in sides)
        by_test_set = sum(side.test_set_variance for side in sides)
        # The test set's variance is known, but it must not pass for more units: only theirs gives the freedom.
        freedom = float(min(counts) - 1)
        if by_units > 0:
            freedom = 1 / sum((side.unit_variance / by_units) ** 2 / (len(side.values) - 1) for side in sides)
        return cls(first.mean - second.mean, math.sqrt(by_units + by_test_set), freedom, least_p(*counts))

    @property
    def interval(self) -> Interval:
        half = float(stdtrit(self.freedom, 1 - ALPHA / 2)) * self.error
        return self.value - half, self.value + half

    @property
    def p(self) -> float:
        """Of the two-sided test that it is 0."""
        return min(1.0, max(self.least_p, 2 * self._chance_beyond(abs(self.value))))

    def p_outside(self, margin: float) -> float:
        """Of the two one-sided tests that it is at least this far from 0."""
        return max(self.least_p, self._chance_beyond(margin - abs(self.value)))

    def _chance_beyond(self, distance: float) -> float:
        if self.error == 0:
            return 0.0 if distance > 0 else 1.0
        return float(stdtr(self.freedom, -distance / self.error))


def least_p(first_units: int, second_units: int) -> float:
    """The chance that one design, whose runs either learn or do not, fills one arm with each kind.

    Welch's test sees no spread in such arms, and would call them certainly different. So no p is below this.
    """
    share = first_units / (first_units + second_units)
    return min(1.0, 2 * share**first_units * (1 - share) ** second_units)


def look_factor(look: int) -> float:
    """What a p is multiplied by at this look, counted from 1. The looks share the 5% as 0.04, 0.005, 0.0025, ..."""
    share = _FIRST_LOOK if look <= 1 else (ALPHA - _FIRST_LOOK) / 2 ** (look - 1)
    return ALPHA / share


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false claim is at most the level that they are compared with."""
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted


def units_needed(comparisons: int, look: int = 1) -> int:
    """The fewest units an arm with which any finding is possible."""
    units = 2
    while least_p(units, units) * comparisons * look_factor(look) >= ALPHA:
        units += 1
    return units
