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
from statistics import fmean

from search_spaces.spec.region import Point, Region
from search_spaces.spec.schema import Asha, Space
from search_spaces.validate.space import read_space
from study import api
from study.analysis.results import Results
from study.record.entries import Trial
from study.record.folder import Folder
from study.tuning.asha import Rungs
from study.tuning.sampler import Sampler

EVALUATIONS = 16
ARMS = {"iso_flop": "aligned", "length_generalization": "frozen_context"}
RULES = [(0.125, 2), (0.125, 4), (0.25, 2), (0.25, 4), (0.5, 2)]


@dataclass(frozen=True)
class Curve:
    trial: Trial
    values: list[float]
    """The objective at each evaluation that it lived to."""

    def at(self, share: float) -> float | None:
        index = round(share * EVALUATIONS) - 1
        return self.values[index] if index < len(self.values) else None


def train_pool(name: str, arm: str, size: int, out: str) -> list[Curve]:
    others = {f"arms.{other}": None for other in api.load_space(name).arms if other != arm}
    unsearched = {"asha": False, "search.sampler": "random", "search.trials_per_arm": size, "eval.times": EVALUATIONS}
    unconfirmed = {"confirm": {"seeds": 1, "metric": None, "baseline": None}, "eval.test": []}
    study = api.launch(
        api.load_space(name, settings=others | unsearched | unconfirmed), out=out, name=f"{name}-{arm}-pool"
    )
    results = Results(Folder(study.path))
    trials = results.standings[arm].search[:size]
    return [
        Curve(trial, [value for _, value in results.curve(trial, results.space.objective.metric)]) for trial in trials
    ]


def distance(region: Region, first: Point, second: Point) -> float:
    total = 0.0
    for path, axis in region.ranges.items():
        scale = math.log if axis.kind == "log_uniform" else float
        apart = abs(scale(first[path]) - scale(second[path])) / ((scale(axis.high) - scale(axis.low)) or 1)
        total += bool(apart) if axis.kind == "choice" else apart
    return total


def run(curve: Curve, space: Space, rungs: Rungs | None) -> Trial:
    """The trial as it would have ended under this rule."""
    seen: dict[int, float] = {}
    for number, share in enumerate(map(float, rungs.settings.rungs()) if rungs else ()):
        if (value := curve.at(share)) is None:
            break
        seen[number] = value
        if rungs and not rungs.add(number, space.objective.cost(value)):
            return curve.trial.model_copy(update={"outcome": "pruned", "progress": share, "rungs": seen})
    return curve.trial.model_copy(update={"rungs": seen})


def budgets_to_best(pool: list[Curve], best: set[str], space: Space, arm: str, asha: Asha | None, seed: int) -> float:
    """A search that stops all of the best is charged for them again, as if it then went on without stopping."""
    region, rungs = Region(space.arms[arm]), asha and Rungs(asha)
    sampler = Sampler(arm, region, space.search.model_copy(update={"seed": seed}), space.objective)
    untried, history = random.Random(seed).sample(pool, len(pool)), []
    while untried and (proposal := sampler.propose(history)):
        nearest = min(untried, key=lambda curve: distance(region, curve.trial.point, proposal.point))
        untried.remove(nearest)
        history.append(run(nearest, space, rungs))
        if history[-1].id in best and history[-1].outcome == "completed":
            return sum(trial.progress for trial in history)
    stopped = sum(trial.outcome == "pruned" for trial in history)
    return sum(trial.progress for trial in history) + (stopped + 1) / (len(best) + 1)


def wrongly_stopped(pool: list[Curve], best: set[str], space: Space, asha: Asha) -> tuple[float, float]:
    """In searches of the shipped length: the share of the pool's best, and of would-be winners, that are stopped."""
    generator, of_best, of_winners = random.Random(0), [], []
    for _ in range(2000):
        drawn, rungs = generator.sample(pool, min(len(pool), space.search.trials_per_arm)), Rungs(asha)
        stopped = {curve.trial.id: run(curve, space, rungs).outcome == "pruned" for curve in drawn}
        of_best += [stopped[trial] for trial in best & stopped.keys()]
        of_winners.append(stopped[ranked(drawn, space)[0]])
    return fmean(of_best), fmean(of_winners)


def ranked(curves: list[Curve], space: Space) -> list[str]:
    curves = sorted(
        curves, key=lambda c: (c.trial.outcome != "completed", space.objective.cost(c.trial.objective or 0))
    )
    return [curve.trial.id for curve in curves]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--space", choices=ARMS, default="iso_flop")
    parser.add_argument("--arm", help="default: the one that searches the most settings")
    parser.add_argument("--pool", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--out", default="runs/benchmarks")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    arm, space = arguments.arm or ARMS[arguments.space], read_space(arguments.space).space
    pool, shipped = train_pool(arguments.space, arm, arguments.pool, arguments.out), space.asha or Asha()
    best = set(ranked(pool, space)[: math.ceil(0.05 * len(pool))])
    # Drawing without replacement, each other configuration comes before all of the best with this chance.
    stock = 1 + sum(curve.trial.progress for curve in pool if curve.trial.id not in best) / (len(best) + 1)
    print(f"Random search without stopping takes {stock:.1f} budgets to reach the best {len(best)} of {len(pool)}.")
    rules = [shipped.model_copy(update={"first_rung": first, "reduction": by}) for first, by in RULES]
    found = {}
    for asha in dict.fromkeys([None, *rules, shipped]):
        ours = fmean(budgets_to_best(pool, best, space, arm, asha, seed) for seed in range(arguments.seeds))
        of_best, of_winners = wrongly_stopped(pool, best, space, asha) if asha else (0, 0)
        found[asha] = {"ratio": stock / ours, "best_stopped": of_best, "winners_stopped": of_winners}
        name = f"first rung {asha.first_rung}, reduction {asha.reduction:g}" if asha else "no stopping"
        print(
            f"TPE, {name}{' (shipped)' * (asha == shipped)}: {stock / ours:.2f}×; "
            f"stops {of_best:.0%} of the best, {of_winners:.0%} of winners"
        )
    print(json.dumps(found[shipped]) if arguments.json else f"ratio: {found[shipped]['ratio']:.2f}")


if __name__ == "__main__":
    main()
