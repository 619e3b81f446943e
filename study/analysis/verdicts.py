"""Compares arms, with at most a 5% chance of any false finding in one set of comparisons."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from search_spaces.spec.schema import Confirm
from study.analysis.statistics import ALPHA, FIRST_LOOK, Difference, Estimate, holm, look_factor

Conclusion = Literal["better", "worse", "equivalent", "unclear", "none"]
"""What a comparison concludes of the arm against its reference. `none` means that no test could be made."""


class Pair(NamedTuple):
    arm: str
    reference: str


@dataclass(frozen=True)
class Verdict:
    """The result of testing one arm's mean against a reference arm's."""

    arm: str
    reference: str
    better: bool
    """Whether the arm's mean is better than the reference's."""
    p: float | None
    """The p-value, corrected for the number of comparisons and of looks. None if there is no verdict."""
    withheld: str = ""
    """Why there is no verdict. Empty if there is one, or if the only reason is too few runs."""
    difference: float | None = None
    """The arm's mean minus the reference's. `low` and `high` are the ends of its uncorrected interval."""
    low: float | None = None
    high: float | None = None
    equivalent_within: float | None = None
    """`confirm.margin`, if the arms' typical runs were shown to differ by less than it."""
    searched_once: tuple[str, ...] = ()
    """The arms that rest on a single search. For them the verdict is about one configuration, not the design."""

    @property
    def finding(self) -> Conclusion:
        if self.p is None:
            return "none"
        if self.equivalent_within is not None:
            return "equivalent"
        if self.p < ALPHA:
            return "better" if self.better else "worse"
        return "unclear"

    @property
    def clear(self) -> bool:
        return self.finding in ("better", "worse")

    @property
    def obstacle(self) -> str:
        """Why there is no verdict. It has a meaning only if `p` is None."""
        return self.withheld or "a test needs two seeds of each, or two searches where they are repeated"


def interval_alpha(confirm: Confirm) -> float:
    """The alpha at which the intervals of differences are computed.

    A study that stops once its intervals are narrow tends to stop when they are too narrow by chance. Such a study
    computes them at 96%, so that they still cover 95%.
    """
    return FIRST_LOOK if confirm.settles else ALPHA


def planned_pairs(arms: Sequence[str], confirm: Confirm) -> list[Pair]:
    """The pairs of arms that the correction for multiple comparisons counts.

    Without `confirm.pairs` or a baseline, arms are compared with the leader. The data pick the leader, so every pair
    then counts.
    """
    if confirm.pairs:
        return [Pair(*pair) for pair in confirm.pairs]
    if confirm.baseline is not None:
        return [Pair(arm, confirm.baseline) for arm in arms if arm != confirm.baseline]
    return [Pair(later, earlier) for earlier, later in itertools.combinations(arms, 2)]


def verdicts(
    estimates: Mapping[str, Estimate | None],
    confirm: Confirm,
    minimize: bool,
    looks: Callable[[Pair], int] = lambda _: 1,
    obstacle: Callable[[Pair], str] = lambda _: "",
) -> list[Verdict]:
    """The verdicts on `confirm.pairs`, or else on each arm against the baseline, or else against the leader.

    An arm's estimate is None if its metric has no value. `looks` gives the number of looks at a pair's test scores.
    `obstacle` gives the reason why a pair cannot be compared, or an empty string if it can.
    """
    ranked = ranking(estimates, minimize)
    pairs = [pair for pair in planned_pairs(ranked, confirm) if set(pair) <= estimates.keys()]
    tests = {}
    for pair in pairs:
        first = estimates[pair.arm]
        second = estimates[pair.reference]
        if first and second and first.has_an_error and second.has_an_error and not obstacle(pair):
            tests[pair] = Difference.between(first, second)

    # The p-values, by pair and by the claim that is tested.
    raw = {(pair, "different"): test.p for pair, test in tests.items()}
    if margin := confirm.margin:
        for pair, test in tests.items():
            raw[pair, "equivalent"] = max(test.p_outside(margin), test.p_typical_outside(margin))
    after_looks = [p * look_factor(looks(pair)) for (pair, _), p in raw.items()]
    corrected = dict(zip(raw, holm(after_looks, groups=[pair for pair, _ in raw]), strict=True))

    def verdict(pair: Pair) -> Verdict:
        better = ranked.index(pair.arm) < ranked.index(pair.reference)
        if pair not in tests:
            return Verdict(*pair, better, p=None, withheld=obstacle(pair))
        test = tests[pair]
        within = confirm.margin if corrected.get((pair, "equivalent"), 1) < ALPHA else None
        p = corrected[pair, "different"]
        low, high = test.interval(interval_alpha(confirm))
        return Verdict(*pair, better, p, difference=test.value, low=low, high=high, equivalent_within=within)

    if confirm.pairs or confirm.baseline is not None:
        return [verdict(pair) for pair in pairs]
    return [verdict(pair) for pair in _against_the_leader(ranked, obstacle)]


def _against_the_leader(ranked: list[str], obstacle: Callable[[Pair], str]) -> list[Pair]:
    """Pairs each arm with the best arm ahead of it that it can be compared with, or failing that, with the leader."""
    pairs = []
    for rank, arm in enumerate(ranked[1:], 1):
        comparable = (Pair(arm, ahead) for ahead in ranked[:rank] if not obstacle(Pair(arm, ahead)))
        pairs.append(next(comparable, Pair(arm, ranked[0])))
    return pairs


def ranking(estimates: Mapping[str, Estimate | None], minimize: bool) -> list[str]:
    """The arms from the best mean to the worst, followed by the arms without an estimate."""
    means = {arm: estimate.mean for arm, estimate in estimates.items() if estimate}
    ranked = sorted(means, key=means.__getitem__, reverse=not minimize)
    return ranked + [arm for arm in estimates if arm not in means]
