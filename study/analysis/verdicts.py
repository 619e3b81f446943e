"""Compares arms, with at most a 5% chance of any false finding in one set of comparisons."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from search_spaces.spec.schema import Confirm
from study.analysis.statistics import ALPHA, FIRST_LOOK, Difference, Estimate, holm, look_factor

Finding = Literal["better", "worse", "equivalent", "unclear", "none"]


class Pair(NamedTuple):
    arm: str
    reference: str


@dataclass(frozen=True)
class Verdict:
    arm: str
    reference: str
    better: bool
    """Whether the arm's mean is better than the reference's."""
    p: float | None
    """After the corrections for comparisons and for looks. None if there is no verdict."""
    withheld: str = ""
    """Why there is none, if not for lack of units."""
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    equivalent_within: float | None = None
    """The margin, if the typical runs of the arms were shown to be within it."""
    searched_once: tuple[str, ...] = ()
    """The arms for which one search's winner stands, so that nothing is shown of their designs."""

    @property
    def finding(self) -> Finding:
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
        return self.withheld or "a test needs two seeds of each, or two searches where they are repeated"


def interval_alpha(confirm: Confirm) -> float:
    """A study that stops once its intervals are narrow tends to stop on too narrow ones, so it starts from 96%."""
    return FIRST_LOOK if confirm.settles else ALPHA


def planned_pairs(arms: Sequence[str], confirm: Confirm) -> list[Pair]:
    """Those that the correction counts. A leader is picked from the data, so without a plan every pair counts."""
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
    """For the named pairs, or each arm against the baseline, or else against the leader.

    An arm's estimate is None if its metric has no value. `obstacle` says why a pair cannot be compared, if so.
    """
    ranked = ranking(estimates, minimize)
    pairs = [pair for pair in planned_pairs(ranked, confirm) if set(pair) <= estimates.keys()]
    tests = {}
    for pair in pairs:
        first = estimates[pair.arm]
        second = estimates[pair.reference]
        if first and second and first.has_an_error and second.has_an_error and not obstacle(pair):
            tests[pair] = Difference.between(first, second)

    raw = {(pair, "different"): test.p for pair, test in tests.items()}
    if margin := confirm.margin:
        for pair, test in tests.items():
            raw[pair, "equivalent"] = max(test.p_outside(margin), test.p_typical_outside(margin))
    after_looks = [p * look_factor(looks(pair)) for (pair, _), p in raw.items()]
    corrected = dict(zip(raw, holm(after_looks, groups=[pair for pair, _ in raw]), strict=True))

    def verdict(pair: Pair) -> Verdict:
        better = ranked.index(pair.arm) < ranked.index(pair.reference)
        if pair not in tests:
            return Verdict(*pair, better, None, obstacle(pair))
        test = tests[pair]
        within = confirm.margin if corrected.get((pair, "equivalent"), 1) < ALPHA else None
        return Verdict(
            *pair, better, corrected[pair, "different"], "", test.value, *test.interval(interval_alpha(confirm)), within
        )

    if confirm.pairs or confirm.baseline is not None:
        return [verdict(pair) for pair in pairs]
    return [verdict(pair) for pair in _against_the_leader(ranked, obstacle)]


def _against_the_leader(ranked: list[str], obstacle: Callable[[Pair], str]) -> list[Pair]:
    """Each arm with the best arm that it can be compared with. One that has no such rival gets the leader."""
    pairs = []
    for place, arm in enumerate(ranked[1:], 1):
        comparable = (Pair(arm, ahead) for ahead in ranked[:place] if not obstacle(Pair(arm, ahead)))
        pairs.append(next(comparable, Pair(arm, ranked[0])))
    return pairs


def ranking(estimates: Mapping[str, Estimate | None], minimize: bool) -> list[str]:
    """The best first, and those without a value last."""
    means = {arm: estimate.mean for arm, estimate in estimates.items() if estimate}
    ranked = sorted(means, key=means.__getitem__, reverse=not minimize)
    return ranked + [arm for arm in estimates if arm not in means]
