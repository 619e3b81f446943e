"""Intervals over seeds, and the tests behind verdicts."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from scipy.special import stdtr, stdtrit

from study.training.interface import Score
from tasks.measures import Measure

ALPHA = 0.05
_Z = 1.959963984540054


def wilson(share: float, examples: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it has a width at 0 and at 1."""
    middle = (share + _Z**2 / (2 * examples)) / (1 + _Z**2 / examples)
    half = _Z * math.sqrt(share * (1 - share) / examples + _Z**2 / (4 * examples**2)) / (1 + _Z**2 / examples)
    return middle - half, middle + half


@dataclass(frozen=True)
class Estimate:
    """A metric over seeds."""

    values: tuple[float, ...]
    sampling: tuple[float, float]
    """The interval that the finite test set alone would give."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    """Those of the metric itself."""

    @classmethod
    def of(cls, measure: Measure, scores: Sequence[Score]) -> "Estimate":
        values = tuple(score.value for score in scores)
        mean = fmean(values)
        low, high = measure.bounds
        if not low <= min(values) <= max(values) <= high:  # as an accuracy in percent is not
            low, high = -math.inf, math.inf
        if not measure.sampled:
            return cls(values, (mean, mean), (low, high))
        examples = min(score.examples for score in scores)
        if (low, high) == (0, 1):
            return cls(values, wilson(mean, examples), (low, high))
        half = _Z * fmean(score.deviation for score in scores) / math.sqrt(examples)
        if math.isfinite(high - low):  # examples that all agree do not show that every other would
            half = max(half, wilson(0, examples)[1] * (high - low) / 2)
        return cls(values, (mean - half, mean + half), (low, high))

    @classmethod
    def ratio(cls, ratios: Sequence[float]) -> tuple[float, tuple[float, float] | None]:
        """Their geometric mean, and its interval."""
        logs = tuple(map(math.log, ratios))
        interval = cls(logs, (fmean(logs), fmean(logs))).interval
        return math.exp(fmean(logs)), interval and (math.exp(interval[0]), math.exp(interval[1]))

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval, never narrower than the test set's own. One seed gives none."""
        seeds = len(self.values)
        if seeds < 2:
            return None
        half = float(stdtrit(seeds - 1, 1 - ALPHA / 2)) * math.sqrt(variance(self.values) / seeds)
        low, high = min(self.mean - half, self.sampling[0]), max(self.mean + half, self.sampling[1])
        return max(low, self.limits[0]), min(high, self.limits[1])

    @property
    def squared_error(self) -> float:
        """Of the mean. Seeds share their test examples, so more of them cannot take it below the test set's."""
        floor = (self.sampling[1] - self.sampling[0]) / (2 * _Z)
        return max(variance(self.values) / len(self.values), floor**2)


def welch(first: Estimate, second: Estimate) -> float:
    """The two-sided p-value of Welch's test. Each side needs two seeds."""
    errors = first.squared_error, second.squared_error
    if sum(errors) == 0:
        return float(first.mean == second.mean)
    shares = (error / sum(errors) for error in errors)
    freedom = 1 / sum(share**2 / (len(side.values) - 1) for share, side in zip(shares, (first, second), strict=True))
    return float(2 * stdtr(freedom, -abs(first.mean - second.mean) / math.sqrt(sum(errors))))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false claim is at most the level that they are compared with."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted


@dataclass(frozen=True)
class Verdict:
    arm: str
    reference: str
    better: bool
    """Whether the arm's mean is better than the reference's."""
    p: float | None
    """After Holm's correction. None if there is no verdict."""
    withheld: str = ""
    """Why there is none, if not for lack of seeds."""

    @property
    def obstacle(self) -> str:
        return self.withheld or "a test needs two seeds of each"

    @property
    def clear(self) -> bool:
        return self.p is not None and self.p < ALPHA

    def __str__(self) -> str:
        if self.p is None:
            return f"no verdict on {self.arm} and {self.reference}: {self.obstacle}"
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"
        if not self.clear:
            return f"no clear difference between {self.arm} and {self.reference} ({p})"
        ahead, behind = (self.arm, self.reference) if self.better else (self.reference, self.arm)
        return f"{ahead} beats {behind} ({p})"


def ranking(estimates: Mapping[str, Estimate], minimize: bool) -> list[str]:
    return sorted(estimates, key=lambda arm: estimates[arm].mean, reverse=not minimize)


def verdicts(estimates: Mapping[str, Estimate], baseline: str | None, minimize: bool) -> list[Verdict]:
    """Each arm against the baseline, or else against the leader.

    The leader is picked from the data, so the correction then counts every pair of arms.
    """
    ranked = ranking(estimates, minimize)
    if not ranked or (baseline is not None and baseline not in estimates):
        return []
    reference = baseline or ranked[0]
    testable = [arm for arm in ranked if len(estimates[arm].values) > 1]
    pairs = [pair for pair in itertools.combinations(testable, 2) if baseline is None or baseline in pair]
    adjusted = holm([welch(estimates[first], estimates[second]) for first, second in pairs])
    p_values = dict(zip(map(frozenset, pairs), adjusted, strict=True))
    return [
        Verdict(
            arm,
            reference,
            ranked.index(arm) < ranked.index(reference),
            p_values.get(frozenset((arm, reference))),
        )
        for arm in ranked
        if arm != reference
    ]
