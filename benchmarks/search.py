"""Trains a pool of one arm's configurations to the end, then replays searches on their curves.

Our side is the product's own sampler and ASHA rule, one trial at a time, with each proposal moved to the nearest
configuration of the pool that is still untried. The other side is random search without stopping. The pool is a
study, so a second run only replays.
"""

import argparse
import json
import math
import random
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from search_spaces.spec.region import Point, Region
from search_spaces.spec.schema import Asha, Search
from search_spaces.validate.space import read_space
from study import api
from study.analysis.results import Results
from study.record.entries import Trial
from study.record.folder import Folder
from study.search.asha import Rungs
from study.search.sampler import Sampler

EVALUATIONS = 16
RULES = [(0.125, 2), (0.125, 4), (0.25, 2), (0.25, 4), (0.5, 2)]
WIDER = {  # than the flagship's ranges, so that a search has something to find
    "model": {"depth": 1, "width": {"int": [12, 24], "step": 4}, "heads": {"choice": [1, 2]}},
    "train": {"batch_size": {"choice": [16, 32]}, "lr": {"log_uniform": [4e-3, 2.5e-2]}},
}
# Each pool's space, arm and size, and a budget at which some of its configurations learn and others do not.
POOLS: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "looped": ("iso_flop", "looped", 120, {"budget.flops": 2e10, **WIDER}),
    "fixed": ("iso_flop", "fixed", 120, {"budget.flops": 4e10, **WIDER}),
    "aligned": ("iso_flop", "aligned", 120, {"budget.flops": 5e9, **WIDER}),
    "frozen_context": ("length_generalization", "frozen_context", 24, {}),
}


@dataclass(frozen=True)
class Curve:
    trial: Trial
    values: list[float]
    """The objective at each evaluation that it lived to."""

    def at(self, share: float) -> float | None:
        index = round(share * EVALUATIONS) - 1
        return self.values[index] if index < len(self.values) else None


class Pool:
    def __init__(self, name: str, out: str) -> None:
        space, self.arm, size, settings = POOLS[name]
        settings = settings | {f"arms.{other}": None for other in api.load_space(space).arms if other != self.arm}
        settings |= {"asha": False, "ladder": [], "eval.times": EVALUATIONS, "eval.test": []}
        settings |= {"search": {"sampler": "random", "trials_per_arm": size, "repeats": 1}}
        settings |= {"confirm": {"seeds": 1, "metric": None, "baseline": None, "target": None, "span": None}}
        study = api.launch(api.load_space(space, settings=settings), out=out, name=f"{space}-{self.arm}-pool")

        results = Results(Folder(study.path))
        self.objective = results.study.objective
        self.region = Region(results.space.arms[self.arm], results.snapshot.files)
        self.curves = [
            Curve(trial, [value for _, value in results.curve(trial, self.objective.name)])
            for trial in results.standings[self.arm].search
        ]
        self.best = set(self.ranked(self.curves)[: math.ceil(0.05 * len(self.curves))])

    def ranked(self, curves: list[Curve]) -> list[str]:
        def rank(curve: Curve) -> tuple[bool, float]:
            return curve.trial.outcome != "completed", self.objective.cost(curve.trial.objective or 0)

        return [curve.trial.id for curve in sorted(curves, key=rank)]

    def nearest(self, point: Point, curves: list[Curve]) -> Curve:
        def distance(curve: Curve) -> float:
            total = 0.0
            for path, axis in self.region.ranges.items():
                scale = math.log if axis.logarithmic else float
                apart = abs(scale(point[path]) - scale(curve.trial.point[path]))
                total += bool(apart) if axis.kind == "choice" else apart / ((scale(axis.high) - scale(axis.low)) or 1)
            return total

        return min(curves, key=distance)

    def run(self, curve: Curve, rungs: Rungs | None) -> Trial:
        """The trial as it would have ended under this rule."""
        seen: dict[int, float] = {}
        for number, share in enumerate(map(float, rungs.settings.rungs()) if rungs else ()):
            value = curve.at(share)
            if value is None:
                break
            seen[number] = value
            if rungs and not rungs.add(number, self.objective.cost(value)):
                return curve.trial.model_copy(update={"outcome": "pruned", "progress": share, "rungs": seen})
        return curve.trial.model_copy(update={"rungs": seen})

    def budgets_of_random_search(self) -> float:
        """Drawing without replacement, each other configuration comes before all of the best with one chance."""
        others = sum(curve.trial.progress for curve in self.curves if curve.trial.id not in self.best)
        return 1 + others / (len(self.best) + 1)

    def budgets_to_best(self, search: Search, asha: Asha | None) -> float:
        """A search that stops all of the best is charged for them again, as if it then went on without stopping."""
        rungs = Rungs(asha) if asha else None
        sampler = Sampler(self.arm, self.region, search, self.objective)
        untried = random.Random(search.seed).sample(self.curves, len(self.curves))
        history: list[Trial] = []
        while untried and (proposal := sampler.propose(history)):
            curve = self.nearest(proposal.point, untried)
            untried.remove(curve)
            history.append(self.run(curve, rungs))
            if history[-1].id in self.best and history[-1].outcome == "completed":
                return sum(trial.progress for trial in history)
        stopped = sum(trial.outcome == "pruned" for trial in history)
        return sum(trial.progress for trial in history) + (stopped + 1) / (len(self.best) + 1)

    def wrongly_stopped(self, trials: int, asha: Asha) -> tuple[float, float]:
        """In searches of this many trials: the share of the pool's best, and of would-be winners, that are stopped."""
        generator = random.Random(0)
        of_best = []
        of_winners = []
        for _ in range(2000):
            drawn = generator.sample(self.curves, min(len(self.curves), trials))
            rungs = Rungs(asha)
            stopped = {curve.trial.id: self.run(curve, rungs).outcome == "pruned" for curve in drawn}
            of_best += [stopped[trial] for trial in self.best & stopped.keys()]
            of_winners.append(stopped[self.ranked(drawn)[0]])
        return fmean(of_best), fmean(of_winners)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool", choices=POOLS, default="looped")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--startup-trials", type=int, help="in place of the space's")
    parser.add_argument("--out", default="runs/benchmarks")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    pool = Pool(arguments.pool, arguments.out)
    space = read_space(POOLS[arguments.pool][0]).space
    shipped = space.asha or Asha()
    search = space.search.model_copy(update={"startup_trials": arguments.startup_trials or space.search.startup_trials})

    stock = pool.budgets_of_random_search()
    print(f"Random search takes {stock:.1f} budgets to reach the best {len(pool.best)} of {len(pool.curves)}.")
    rules = [shipped.model_copy(update={"first_rung": first, "reduction": by}) for first, by in RULES]
    found = {}
    for asha in dict.fromkeys([None, *rules, shipped]):
        costs = [pool.budgets_to_best(search.model_copy(update={"seed": s}), asha) for s in range(arguments.seeds)]
        ratio = stock / fmean(costs)
        error = ratio * stdev(costs) / fmean(costs) / math.sqrt(len(costs))
        of_best, of_winners = pool.wrongly_stopped(search.trials_per_arm, asha) if asha else (0, 0)
        found[asha] = {"ratio": ratio, "best_stopped": of_best, "winners_stopped": of_winners}
        name = f"first rung {asha.first_rung}, reduction {asha.reduction:g}" if asha else "no stopping"
        note = " (shipped)" if asha == shipped else ""
        stopped = f"stops {of_best:.0%} of the best, {of_winners:.0%} of winners"
        print(f"TPE, {name}{note}: {ratio:.2f}× ± {error:.2f}; {stopped}")
    print(json.dumps(found[shipped]) if arguments.json else f"ratio: {found[shipped]['ratio']:.2f}")


if __name__ == "__main__":
    main()
