"""Simulated studies, judged by the product's own statistics: false findings, coverage and power.

Each search finds a winner of its own, each seed adds noise to it, and all are scored on one finite test set, whose
luck is each arm's own. A study is looked at after 3, 5 and 8 searches, and stops at its first finding.
"""

import argparse
import json
from collections.abc import Callable

import numpy as np

from search_spaces.spec.schema import Confirm
from study.analysis.scaling import Point, cost_to_reach, multipliers
from study.analysis.statistics import Estimate
from study.analysis.verdicts import verdicts
from study.training.interface import Score
from tasks.measures import SUCCESS_RATE

EXAMPLES = 1024
SEED_NOISE = 0.01

Winners = Callable[[np.random.Generator, int], np.ndarray]
"""The true accuracies of the winners of this many searches."""

KINDS: dict[str, Winners] = {
    "normal": lambda generator, count: generator.normal(0.6, 0.05, count),
    "steady": lambda generator, count: np.full(count, 0.6),  # the test set is most of the error
    "skewed": lambda generator, count: 0.95 - generator.exponential(0.08, count),
    "saturated": lambda generator, count: generator.normal(1.0, 0.02, count),
    "learns or not": lambda generator, count: generator.choice([0.3, 0.97], count),
    "rarely fails": lambda generator, count: generator.choice([0.3, 0.97], count, p=[0.15, 0.85]),
}


def true_scores(kind: str, generator: np.random.Generator, count: int) -> np.ndarray:
    return np.clip(KINDS[kind](generator, count) + generator.normal(0, SEED_NOISE, count), 0, 1)


def measured(truth: np.ndarray, generator: np.random.Generator) -> list[list[Score]]:
    """An example is answered by every model that is better than it is hard."""
    hardness = np.sort(generator.random(EXAMPLES))
    return [[Score(right / EXAMPLES, EXAMPLES, 0.5)] for right in np.searchsorted(hardness, truth).tolist()]


def finding_rate(kind: str, arms: int, looks: tuple[int, ...], studies: int, lead: float = 0.0) -> float:
    """The share of studies in which some arm is said to beat another. The first arm is ahead by `lead`."""
    generator = np.random.default_rng(0)
    found = 0
    for _ in range(studies):
        truths = [true_scores(kind, generator, looks[-1]) + (lead if arm == 0 else 0) for arm in range(arms)]
        scores = [measured(truth, generator) for truth in truths]
        for look, searches in enumerate(looks, 1):
            estimates = {str(arm): Estimate.of(SUCCESS_RATE, own[:searches]) for arm, own in enumerate(scores)}
            if any(verdict.clear for verdict in verdicts(estimates, Confirm(), False, lambda _, look=look: look)):
                found += 1
                break
    return found / studies


def coverage(kind: str, searches: int, studies: int) -> float:
    """The share of an arm's intervals that hold its true mean."""
    generator = np.random.default_rng(0)
    mean = true_scores(kind, generator, 10**6).mean()
    covered = 0
    for _ in range(studies):
        scores = measured(true_scores(kind, generator, searches), generator)
        low, high = Estimate.of(SUCCESS_RATE, scores).interval or (0, 0)
        covered += bool(low <= mean <= high)
    return covered / studies


def multiplier_rates(ratio: float, searches: int, studies: int, spread: float = 0.4) -> tuple[float, float]:
    """The coverage of a multiplier's interval, and the share of findings, for log-normal costs inside the ladder."""
    generator = np.random.default_rng(0)
    ladder = 2.0 ** np.arange(-8, 9)
    confirm = Confirm(baseline="reference", target=0.9)
    covered = found = 0
    for _ in range(studies):
        costs = {}
        for family, typical in (("family", 1 / ratio), ("reference", 1)):
            true_costs = typical * generator.lognormal(0, spread, searches)
            curves = [[Point(flops, 1 / (1 + (cost / flops) ** 2 / 9)) for flops in ladder] for cost in true_costs]
            costs[family] = [cost_to_reach(0.9, curve, SUCCESS_RATE) for curve in curves]
        [row] = multipliers(costs, confirm)
        covered += (row.low or 0) <= ratio <= (row.high or 0)
        found += row.finding != "unclear"
    return covered / studies, found / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    studies = parser.parse_args().studies
    plans = [(3,), (5,), (3, 5, 8)]
    for kind in KINDS:
        false = max(finding_rate(kind, arms, looks, studies) for arms in (2, 3, 6) for looks in plans)
        covered = {searches: coverage(kind, searches, studies) for searches in (5, 10, 30)}
        print(f"{kind}: at most {false:.1%} of studies have a false finding; coverage {json.dumps(covered)}")
    for searches in (3, 5, 10):
        power = {lead: finding_rate("normal", 2, (searches,), studies, lead) for lead in (0.05, 0.1, 0.15)}
        rates = {ratio: multiplier_rates(ratio, searches, studies) for ratio in (1, 1.5, 2, 3)}
        print(f"{searches} searches: power by lead {power}; a multiplier's coverage and findings by ratio {rates}")


if __name__ == "__main__":
    main()
