"""Proposes a search's next configuration, as a pure function of the trials that it has had."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from search_spaces.spec.metrics import Metric
from search_spaces.spec.ranges import Range
from search_spaces.spec.region import Point, Region
from search_spaces.spec.schema import Search
from search_spaces.spec.trial import TrialConfig
from study.record.entries import Origin, Trial
from study.record.standings import final_costs
from study.search.quiet import optuna, quiet_study
from tasks.draws import key

_TPE_TRIES = 16
_RANDOM_TRIES = 2000
_GRID_TRIES = 200_000
# TPE's time grows with its history, so in a long search it sees only the best and the latest trials.
_BEST = 25
_LATEST = 125

Candidates = Iterator[tuple[Point, Origin]]


class Proposal(NamedTuple):
    point: Point
    config: TrialConfig
    origin: Origin


def _distribution(axis: Range) -> optuna.distributions.BaseDistribution:
    if axis.kind == "choice":
        return optuna.distributions.CategoricalDistribution(list(axis.steps))
    numbers = optuna.distributions.FloatDistribution if axis.fractional else optuna.distributions.IntDistribution
    return numbers(axis.low, axis.high, log=axis.logarithmic, step=axis.step)


class Sampler:
    def __init__(self, name: str, region: Region, search: Search, objective: Metric) -> None:
        """`name` is the name of the search, which goes into every seed."""
        self.name = name
        self.region = region
        self.search = search
        self.objective = objective
        self.distributions = {path: _distribution(axis) for path, axis in region.ranges.items()}
        self._starts = [point for point in map(region.locate, search.start) if point]

    def propose(self, history: Sequence[Trial]) -> Proposal | None:
        """The first candidate that is valid and not in `history`, or None if the arm has no such configuration."""
        tried = {trial.config_id for trial in history}
        for point, origin in self._candidates(history):
            try:
                config = self.region.config(point)
            except ValueError:
                continue
            if config.id not in tried:
                return Proposal(point, config, origin)
        return None

    def as_optuna_trial(self, trial: Trial, costs: Mapping[str, float]) -> optuna.trial.FrozenTrial:
        """The trial in Optuna's form. One that ASHA stopped is pruned, and never complete with its early score.

        `costs` has the final cost of each completed trial, by its id.
        """
        state = optuna.trial.TrialState.RUNNING
        value = None
        rungs = {}
        if trial.outcome == "completed":
            state = optuna.trial.TrialState.COMPLETE
            value = costs[trial.id]
        elif trial.finished:  # a pruned trial without a rung ranks last, so TPE avoids what diverges or fails
            state = optuna.trial.TrialState.PRUNED
        if trial.outcome == "pruned":
            rungs = {rung: self.objective.cost(score) for rung, score in trial.rungs.items()}
        return optuna.trial.create_trial(
            state=state, value=value, params=trial.point, distributions=self.distributions, intermediate_values=rungs
        )

    def _candidates(self, history: Sequence[Trial]) -> Candidates:
        """Points to try, in order: those of `search.start`, the sampler's own, random ones, and the whole grid."""
        seed = key(self.search.seed, self.name, len(history)) % 2**32
        yield from self._from_starts(history, random.Random(seed))
        if self.search.sampler == "grid":
            yield from self._shuffled_grid(sum(trial.origin == "grid" for trial in history), "grid")
            return
        if self.search.sampler == "tpe" and sum(trial.finished for trial in history) >= self.search.startup_trials:
            yield from self._from_tpe(history, seed)
        elif self.search.sampler == "tpe":
            yield self._latin_hypercube(len(history), random.Random(seed)), "random"
        generator = random.Random(seed)
        tries = min(_RANDOM_TRIES, 10 * self.region.grid_size) if self.region.discrete else _RANDOM_TRIES
        for _ in range(tries):
            yield self.region.sample(generator), "random"
        yield from self._shuffled_grid(0, "random")

    def _from_starts(self, history: Sequence[Trial], generator: random.Random) -> Candidates:
        """The untried points of `search.start`, with random values for the ranges that they leave open."""
        started = [trial.point for trial in history if trial.origin == "start"]
        for start in self._starts:
            matches = [point for point in started if start.items() <= point.items()]
            if matches:
                started.remove(matches[0])
                continue
            for _ in range(_TPE_TRIES):
                yield self.region.sample(generator) | start, "start"

    def _from_tpe(self, history: Sequence[Trial], seed: int) -> Candidates:
        study = quiet_study(optuna.samplers.TPESampler(seed=seed, n_startup_trials=0))
        costs = final_costs(history, self.objective)
        older = [trial for trial in history[:-_LATEST] if trial.id in costs]
        best = sorted(older, key=lambda trial: costs[trial.id])
        study.add_trials(self.as_optuna_trial(trial, costs) for trial in [*best[:_BEST], *history[-_LATEST:]])
        for _ in range(_TPE_TRIES):
            asked = study.ask(self.distributions)
            yield asked.params, "tpe"
            study.tell(asked, state=optuna.trial.TrialState.PRUNED)  # it was invalid or a repeat: look elsewhere

    def _latin_hypercube(self, number: int, generator: random.Random) -> Point:
        """Point `number` of a Latin hypercube, so that the few startup trials cover each range from end to end."""
        count = self.search.startup_trials
        point = {}
        for path, axis in self.region.ranges.items():
            shuffler = random.Random(key(self.search.seed, self.name, path, number // count))
            stratum = shuffler.sample(range(count), count)[number % count]
            # The strata's midpoints reach every value of a range that has no more values than strata.
            has_few_values = axis.discrete and len(axis.steps) <= count
            offset = 0.5 if has_few_values else generator.random()
            point[path] = axis.at((stratum + offset) / count)
        return point

    def _shuffled_grid(self, start: int, origin: Origin) -> Candidates:
        """Every point of the grid once, in an order that varies all settings even if the search ends early.

        The order steps through the grid by a stride near the golden ratio of its size, and coprime to that size.
        `start` is the number of steps to skip.
        """
        size = self.region.grid_size
        stride = int(size * 0.618) + key(self.search.seed, self.name) % (1 + size // 8)
        while math.gcd(stride, size) != 1:
            stride += 1
        # This wraps around to the skipped points: a grid that was widened has another order, so they may be untried.
        for index in range(start, start + min(size, _GRID_TRIES)):
            yield self.region.grid_point(index * stride % size), origin
