"""Intervals and tests over independent units: an arm's searches if it has several, and else its seeds."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betaincinv, stdtr, stdtrit

from study.training.interface import Score
from study.training.scoring.by_example import unpack
from tasks.measures import Measure

ALPHA = 0.05
FIRST_LOOK = 0.04
_STRETCHES = 32  # the contiguous parts of a test set over which an exact estimate is compared
_MOST_SKEW = 2  # the skew of an exponential distribution
_UNBOUNDED = (-math.inf, math.inf)
_Z = 1.959963984540054  # the normal distribution's quantile at 1 - ALPHA / 2

Interval = tuple[float, float]


def wilson(share: float, examples: int) -> Interval:
    """Wilson's 95% interval of a proportion. Unlike the normal interval, it has a width at 0 and at 1."""
    middle = (share + _Z**2 / (2 * examples)) / (1 + _Z**2 / examples)
    half = _Z * math.sqrt(share * (1 - share) / examples + _Z**2 / (4 * examples**2)) / (1 + _Z**2 / examples)
    return middle - half, middle + half


def clopper_pearson(successes: int, tries: int) -> Interval:
    """The exact 95% interval of a probability."""
    failures = tries - successes
    low = betaincinv(successes, failures + 1, ALPHA / 2) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - ALPHA / 2) if failures else 1
    return float(low), float(high)


def standard_error(score: Score) -> float:
    return score.deviation / math.sqrt(score.examples)


def stacked(effects: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The arrays [examples] as one of [rows, examples], or None if one is missing or their lengths differ."""
    known = [own for own in effects if own is not None]
    return np.stack(known) if len(known) == len(effects) and len(set(map(len, known))) == 1 else None


def mean_effects(scores: Sequence[Score]) -> np.ndarray | None:
    """Each test example's deviation [examples] from the mean score, averaged over the scores.

    None unless all have kept their examples' results, which a trial does only for the verdict's metric of its time.
    """
    effects = stacked([unpack(score.by_example) if score.by_example else None for score in scores])
    return None if effects is None else effects.mean(0, dtype=np.float64)


@dataclass(frozen=True)
class Estimate:
    """An arm's mean of a metric, with the two sources of its error: the units, and the finite test set."""

    values: tuple[float, ...]
    """The metric's value for each unit."""
    sampling: Interval
    """The interval that the finite test set alone would give."""
    limits: Interval = _UNBOUNDED
    """The least and the greatest value that the metric can have."""
    effects: np.ndarray | None = field(default=None, compare=False)
    """[units, examples]: each example's result less its unit's value, if that is known."""
    exact: bool = False
    """Whether every run would give this value, so that only the test set's error is left."""

    @classmethod
    def with_error(cls, values: Sequence[float], error: float, effects: np.ndarray | None = None) -> "Estimate":
        """An estimate from the units' values. `error` is the standard error that the test set gives their mean."""
        mean = fmean(values)
        return cls(tuple(values), (mean - _Z * error, mean + _Z * error), effects=effects)

    @classmethod
    def of(cls, measure: Measure, units: Sequence[Sequence[Score]], exact: bool = False) -> "Estimate":
        """An estimate from each unit's scores. A unit's value is the mean of its scores."""
        if exact:
            return replace(cls.of(measure, units[:1]), exact=True)
        values = tuple(fmean(score.value for score in unit) for unit in units)
        scores = [score for unit in units for score in unit]
        mean = fmean(values)
        low, high = measure.bounds
        if min(values) < low or max(values) > high:  # a plug-in's task can break its bounds, as with a percentage
            low, high = _UNBOUNDED
        if not measure.sampled:
            return cls(values, (mean, mean), (low, high))
        examples = min(score.examples for score in scores)
        effects = stacked([mean_effects(unit) for unit in units])
        if (low, high) == (0, 1):
            return cls(values, wilson(mean, examples), (low, high), effects)
        half = _Z * fmean(map(standard_error, scores))
        if math.isfinite(high - low):  # examples that all agree do not show that every other would
            half = max(half, wilson(0, examples)[1] * (high - low) / 2)
        return cls(values, (mean - half, mean + half), (low, high), effects)

    @classmethod
    def ratio(cls, ratios: Sequence[float], error: float) -> tuple[float, Interval | None]:
        """The geometric mean of ratios, and its interval. `error` is the test set's standard error of its log."""
        logs = cls.with_error([math.log(ratio) for ratio in ratios], error)
        interval = logs.interval
        return math.exp(logs.mean), (math.exp(interval[0]), math.exp(interval[1])) if interval else None

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def has_an_error(self) -> bool:
        """Whether the error is known. One unit does not tell how far runs differ."""
        return self.exact or len(self.values) > 1

    @property
    def interval(self) -> Interval | None:
        """The 95% interval, or None for a single unit.

        Student's interval over the units and the test set's interval are added in squares. The side of the likely long
        tail is made longer.
        """
        if not self.has_an_error:
            return None
        if self.exact:
            return max(self.sampling[0], self.limits[0]), min(self.sampling[1], self.limits[1])
        student = float(stdtrit(len(self.values) - 1, 1 - ALPHA / 2))
        skew = self._likely_skew
        allowance = abs(skew) * (2 * student**2 + 1) / (6 * math.sqrt(len(self.values)))  # by Cornish and Fisher
        error = math.sqrt(self.unit_variance)
        down = error * (student + allowance if skew < 0 else student)
        up = error * (student + allowance if skew > 0 else student)
        low = self.mean - math.hypot(down, self.mean - self.sampling[0])
        high = self.mean + math.hypot(up, self.sampling[1] - self.mean)
        return max(low, self.limits[0]), min(high, self.limits[1])

    @property
    def _likely_skew(self) -> float:
        """The skew to allow for. Values near a limit have a long tail away from it, which few units often miss.

        This is twice the skew of a gamma distribution with their spread, as such units understate the spread too.
        """
        spread = math.sqrt(self.unit_variance * len(self.values))
        if not spread:
            return 0.0
        pushes = (4 * spread / max(abs(self.mean - limit), spread) for limit in self.limits)
        from_below, from_above = (min(_MOST_SKEW, push) for push in pushes)
        return from_below - from_above

    @cached_property
    def unit_variance(self) -> float:
        """The variance of the mean that comes from differences between the units. Equal values give exactly 0."""
        if self.exact:
            return 0.0
        return float(np.var(np.subtract(self.values, self.values[0]), ddof=1)) / len(self.values)

    @property
    def test_set_variance(self) -> float:
        """The variance of the mean that comes from the test set. The units share that, so more do not lower it."""
        return ((self.sampling[1] - self.sampling[0]) / (2 * _Z)) ** 2


class Difference(NamedTuple):
    """One estimate's mean less another's, by Welch's method. Each needs two units, or must be exact.

    Between two exact estimates, this is a paired t-test over stretches of the test set.
    """

    first: Estimate
    second: Estimate
    by_test_set: float
    """The variance of the difference that comes from the finite test set."""

    @classmethod
    def between(cls, first: Estimate, second: Estimate) -> "Difference":
        return cls(first, second, _test_set_variance(first, second))

    @property
    def value(self) -> float:
        return self.first.mean - self.second.mean

    @property
    def error(self) -> float:
        """The standard error of the difference."""
        return math.sqrt(self.first.unit_variance + self.second.unit_variance + self.by_test_set)

    @property
    def freedom(self) -> float:
        """The degrees of freedom. They come from the units alone, or the test set would pass for more units."""
        return self._freedom_of([(side.unit_variance, len(side.values)) for side in self._varying])

    @property
    def _varying(self) -> list[Estimate]:
        """The sides whose runs differ."""
        return [side for side in (self.first, self.second) if not side.exact]

    def _freedom_of(self, parts: Sequence[tuple[float, int]]) -> float:
        """The degrees of freedom, from each varying side's variance and units, or else from the stretches."""
        if parts:
            return _welch_freedom(parts)
        examples = _STRETCHES if self.first.effects is None else self.first.effects.shape[1]
        return max(1, min(_STRETCHES, examples) - 1)

    @property
    def least_p(self) -> float:
        """The least p that these numbers of units allow.

        An exact side counts as having as many units as the other, as it would if it were run that often.
        """
        counts = [len(side.values) for side in self._varying]
        return least_p(counts[0], counts[-1]) if counts else 0.0

    def interval(self, alpha: float = ALPHA) -> Interval:
        half = float(stdtrit(self.freedom, 1 - alpha / 2)) * self.error
        return self.value - half, self.value + half

    def width_with(self, units: Sequence[int], alpha: float) -> float:
        """The expected width of the interval if the two sides had these numbers of units."""
        sides = zip((self.first, self.second), units, strict=True)
        parts = [(side.unit_variance * len(side.values) / count, count) for side, count in sides if not side.exact]
        error = math.sqrt(sum(variance for variance, _ in parts) + self.by_test_set)
        return 2 * float(stdtrit(self._freedom_of(parts), 1 - alpha / 2)) * error

    @property
    def p(self) -> float:
        """The p-value of the two-sided test against a difference of 0."""
        return min(1.0, max(self.least_p, 2 * self._chance_beyond(abs(self.value))))

    def p_outside(self, margin: float) -> float:
        """The p-value of the two one-sided tests (TOST) against a difference of at least `margin` either way."""
        return max(self.least_p, self._chance_beyond(margin - abs(self.value)))

    def p_typical_outside(self, margin: float) -> float:
        """The p-value of the sign tests against the typical runs, the medians, being at least `margin` apart.

        A few runs can show that medians are close. They cannot show it of the means, which a rare failure moves.
        """
        p_values = [0.0]
        for own, other in ((self.first, self.second), (self.second, self.first)):
            if own.exact:
                continue
            outside = sum(abs(value - median(other.values)) >= margin for value in own.values)
            p_values.append(float(bdtr(outside, len(own.values), 0.5)))
        return max(p_values)

    def _chance_beyond(self, distance: float) -> float:
        """The probability, by Student's t, that the error alone exceeds this distance on one side."""
        if self.error == 0:
            return 0.0 if distance > 0 else 1.0
        return float(stdtr(self.freedom, -distance / self.error))


def _welch_freedom(parts: Sequence[tuple[float, int]]) -> float:
    """Welch's degrees of freedom, from the variance of each side's mean and its number of units."""
    total = sum(variance for variance, _ in parts)
    if not total:
        return min(count for _, count in parts) - 1
    return 1 / sum((variance / total) ** 2 / (count - 1) for variance, count in parts)


def _test_set_variance(first: Estimate, second: Estimate) -> float:
    """The variance that the test set gives the difference of two estimates.

    Examples are paired where their results are known, since one that is hard for both arms moves neither past the
    other.
    """
    if first.effects is None or second.effects is None or first.effects.shape[1] != second.effects.shape[1]:
        return first.test_set_variance + second.test_set_variance
    examples = first.effects.shape[1]
    differences = first.effects.mean(0) - second.effects.mean(0)  # [examples]
    has_stretches = (first.exact or second.exact) and examples > 1
    between_examples = _variance_over_stretches(differences) if has_stretches else np.var(differences)
    # Each run also has noise of its own on each example, which the variance over units has already counted.
    counted = sum(own.var(0, ddof=1).mean() / len(own) for own in (first.effects, second.effects) if len(own) > 1)
    extent = first.limits[1] - first.limits[0]
    # Examples that all agree do not show that every other would.
    least = (extent * wilson(0, examples)[1] / _Z) ** 2 / 2 if math.isfinite(extent) else 0
    return max(least, float(between_examples - counted) / examples)


def _variance_over_stretches(values: np.ndarray) -> float:
    """The variance of one example that would give their mean its error. Neighbors in a text are not independent."""
    stretches = np.array_split(values - values.mean(), min(_STRETCHES, len(values)))
    squares = sum(float(stretch.sum()) ** 2 for stretch in stretches)
    return squares / len(values) * len(stretches) / (len(stretches) - 1)


def least_p(first_units: int, second_units: int) -> float:
    """The chance that one design, whose runs either learn or do not, fills one arm with each kind.

    Welch's test sees no spread in such arms, and would call them certainly different. So no p is below this.
    """
    share = first_units / (first_units + second_units)
    return min(1.0, 2 * share**first_units * (1 - share) ** second_units)


def look_factor(look: int) -> float:
    """The factor on a p-value at this look at the results, counted from 1.

    The looks share the 5% as 0.04, 0.005, 0.0025, and so on.
    """
    share = FIRST_LOOK if look <= 1 else (ALPHA - FIRST_LOOK) / 2 ** (look - 1)
    return ALPHA / share


def holm(p_values: Sequence[float], groups: Sequence[Hashable] | None = None) -> list[float]:
    """Holm's adjusted p-values, with which the chance of any false claim is at most the level of the test.

    Of the hypotheses in one of the `groups`, only one can be true. So they count as one until all are rejected.
    """
    groups = groups or range(len(p_values))
    adjusted = [1.0] * len(p_values)
    left = Counter(groups)
    highest = 0.0
    for index in sorted(range(len(p_values)), key=p_values.__getitem__):
        highest = max(highest, min(1.0, len(left) * p_values[index]))
        adjusted[index] = highest
        left[groups[index]] -= 1
        if not left[groups[index]]:
            del left[groups[index]]
    return adjusted


def units_needed(comparisons: int, look: int = 1) -> int:
    """The fewest units in each arm with which any of this many comparisons can give a finding."""
    units = 2
    while least_p(units, units) * comparisons * look_factor(look) >= ALPHA:
        units += 1
    return units
