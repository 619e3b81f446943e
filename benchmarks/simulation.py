"""Simulated studies, planned and judged by the product's own code: false findings, coverage and power.

The real planner decides what runs, and only training is made up. All arms are scored on one finite test set. Whether
a run gets an example right depends on the example, on what the example is like for that family, and on luck.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import yaml
from scipy.special import expit, ndtri

from search_spaces.spec.schema import Confirm
from search_spaces.validate.space import ValidSpace, read_space
from study.analysis.scaling import costs_by_family, multipliers
from study.analysis.statistics import Estimate
from study.analysis.verdicts import verdicts
from study.analysis.widths import estimates_for, next_repeat
from study.record.entries import Study, Trial
from study.record.storage import Storage
from study.search.messages import Update
from study.search.planner import Planner
from study.training.interface import Result, Score
from study.training.scoring.by_example import pack
from tasks.measures import SUCCESS_RATE

EXAMPLES = 1024
SHARES_OF_LUCK = (0.4, 0.3, 0.3)  # of the example, of the example for a family, and of the run
SEED_NOISE = 0.01
MARGIN = 0.05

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


class Examples:
    """One study's test set."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator
        self._hardness = generator.normal(size=EXAMPLES)
        self._for_family = cache(lambda _: generator.normal(size=EXAMPLES))

    def score(self, family: str, accuracy: float) -> Score:
        parts = (self._hardness, self._for_family(family), self._generator.normal(size=EXAMPLES))
        right = (np.sqrt(SHARES_OF_LUCK) @ np.stack(parts) < ndtri(accuracy)).astype(float)
        return Score(right.mean(), EXAMPLES, right.std(), by_example=pack(right))


class Unwritten:
    """Takes the ledger's place, as a file would cost more than all the rest."""

    def __init__(self, study: Study) -> None:
        self.study = lambda: study
        self.trials = list

    def put_trials(self, *_: object, **__: object) -> None: ...
    def put_study(self, *_: object) -> None: ...


@cache
def _valid(text: str) -> ValidSpace:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "simulated.yaml").write_text(text)
        return read_space(Path(home, "simulated.yaml"))


def run_study(
    space: Mapping[str, Any], accuracy: Callable[[str, float, int], float], generator: np.random.Generator
) -> tuple[Study, list[Trial]]:
    """`accuracy` is a run's true one, from its family, its share of the budget and its seed. Workers are plenty."""
    valid = _valid(yaml.safe_dump({"task": {"kind": "pointer"}, "budget": {"flops": 1e12}, **space}, sort_keys=False))
    study = Study(id="", name="", created=0, space=valid.space, written=[], further_shares=valid.further_shares)
    planner = Planner(Unwritten(study), [Storage("/")], next_repeat)  # type: ignore[arg-type]
    contenders = study.contenders
    examples = Examples(generator)
    while jobs := list(iter(planner.next_job, None)):
        for job in jobs:
            trial = planner.trials[job.trial]
            family, share, _ = contenders[trial.arm]
            scores = {"test/accuracy": examples.score(family, accuracy(family, share, trial.seed))}
            planner.record(trial.id, Update(Result(1, trial.budget_flops, 1, scores=scores, outcome="completed")))
    return study, list(planner.trials.values())


class Rates(NamedTuple):
    false_findings: float
    coverage: float
    power: float
    repeats: float
    """A family's, on average."""

    def __str__(self) -> str:
        return (
            f"false findings {self.false_findings:.1%}, coverage {self.coverage:.1%}, power {self.power:.0%}, "
            f"{self.repeats:.0f} repeats"
        )


def multiplier_rates(repeats: int, span: float, studies: int, spread: float = 0.5) -> Rates:
    """`twin` costs what `reference` does, and `cheap` half. A run has the luck of its seed and of its search."""
    generator = np.random.default_rng(0)
    costs = {"reference": 0.3, "twin": 0.3, "cheap": 0.15}
    confirm = {"seeds": 1, "baseline": "reference", "target": 0.9, "span": span}
    space = {"arms": {name: {} for name in costs}, "ladder": [0.125, 0.25, 0.5], "search": {"repeats": repeats}}
    rows = []
    for _ in range(studies):
        of_the_seed = cache(lambda family, seed: generator.normal())

        def accuracy(family: str, share: float, seed: int, of_the_seed: Any = of_the_seed) -> float:
            luck = spread * (of_the_seed(family, seed) + generator.normal()) / math.sqrt(2)
            return 0.5 + 0.5 * float(expit(math.log(4) + 1.5 * (math.log(share / costs[family]) + luck)))

        study, trials = run_study(space | {"confirm": confirm}, accuracy, generator)
        found = costs_by_family(study, trials)
        cheap, twin = sorted(multipliers(found, study.space.confirm), key=lambda row: row.family)
        covered = [(row.low or 0) <= truth <= (row.high or 0) for row, truth in ((twin, 1), (cheap, 2))]
        is_false = twin.finding != "unclear" or cheap.finding == "worse"
        rows.append((is_false, fmean(covered), cheap.finding == "better", fmean(map(len, found.values()))))
    return Rates(*np.mean(rows, axis=0))


def difference_rates(kind: str, repeats: int, width: float, studies: int) -> Rates:
    """`twin` scores as `reference` does, and `worse` lower by the margin. So only `twin` may be called equivalent."""
    generator = np.random.default_rng(0)
    shifts = {"reference": 0, "twin": 0, "worse": -MARGIN}
    confirm = {"seeds": 1, "baseline": "reference", "margin": MARGIN, "width": width}
    space = {"arms": {name: {} for name in shifts}, "search": {"repeats": repeats}, "confirm": confirm}
    rows = []
    for _ in range(studies):
        study, trials = run_study(space, lambda arm, *_: true_scores(kind, generator, 1)[0] + shifts[arm], generator)
        estimates = estimates_for("width", study, trials)
        twin, worse = sorted(verdicts(estimates, study.space.confirm, minimize=False), key=lambda row: row.arm)
        covered = [(row.low or 0) <= shifts[row.arm] <= (row.high or 0) for row in (twin, worse)]
        is_false = twin.clear or worse.finding in ("equivalent", "better")
        units = fmean(len(estimate.values) for estimate in estimates.values())
        rows.append((is_false, fmean(covered), worse.finding == "worse", units))
    return Rates(*np.mean(rows, axis=0))


def finding_rate(kind: str, arms: int, looks: tuple[int, ...], studies: int, lead: float = 0.0) -> float:
    """The share of studies in which some arm is said to beat another, if a user adds searches until one is.

    The first arm is ahead by `lead`.
    """
    generator = np.random.default_rng(0)
    found = 0
    for _ in range(studies):
        examples = Examples(generator)
        truths = [true_scores(kind, generator, looks[-1]) + (lead if arm == 0 else 0) for arm in range(arms)]
        scores = [[[examples.score(str(arm), min(1, value))] for value in own] for arm, own in enumerate(truths)]
        for look, searches in enumerate(looks, 1):
            estimates = {str(arm): Estimate.of(SUCCESS_RATE, own[:searches]) for arm, own in enumerate(scores)}
            if any(verdict.clear for verdict in verdicts(estimates, Confirm(), False, lambda _, look=look: look)):
                found += 1
                break
    return found / studies


def coverage(kind: str, searches: int, studies: int) -> float:
    """The share of one arm's intervals that hold its true mean."""
    generator = np.random.default_rng(0)
    mean = true_scores(kind, generator, 10**6).mean()
    covered = 0
    for _ in range(studies):
        examples = Examples(generator)
        scores = [[examples.score("", value)] for value in true_scores(kind, generator, searches)]
        low, high = Estimate.of(SUCCESS_RATE, scores).interval or (0, 0)
        covered += bool(low <= mean <= high)
    return covered / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400)
    parser.add_argument("--only", choices=["multipliers", "differences", "arms"])
    arguments = parser.parse_args()
    studies = arguments.studies
    if arguments.only in (None, "multipliers"):
        for repeats, span in ((8, 1000), (8, 2), (64, 1000)):
            print(f"multipliers, from {repeats} repeats to a span of {span}:", multiplier_rates(repeats, span, studies))
    if arguments.only in (None, "differences"):
        plans = [(kind, repeats, 1.9) for repeats in (8, 64) for kind in KINDS]  # any interval is that narrow
        for kind, repeats, width in [*plans, ("normal", 8, 0.1), ("skewed", 8, 0.15)]:
            rates = difference_rates(kind, repeats, width, studies)
            print(f"{kind}, from {repeats} repeats to a width of {width}:", rates, flush=True)
    if arguments.only in (None, "arms"):
        looked_at = [(3,), (5,), (3, 5, 8)]
        for kind in KINDS:
            false = max(finding_rate(kind, arms, looks, studies) for arms in (2, 3, 6) for looks in looked_at)
            covered = ", ".join(f"{coverage(kind, count, 5 * studies):.1%} at {count}" for count in (5, 10, 30))
            print(f"{kind}, with searches added: false findings at most {false:.1%}; an arm's coverage {covered}")


if __name__ == "__main__":
    main()
