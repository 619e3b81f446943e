"""Proposes an arm's next configuration, as a pure function of the trials that it has had."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from search_spaces.spec.metrics import Metric
from search_spaces.spec.region import Point, Range, Region
from search_spaces.spec.schema import Search
from search_spaces.spec.trial import TrialConfig
from study.record.entries import Trial
from tasks.draws import key

_MODEL_TRIES, _RANDOM_TRIES, _GRID_TRIES = 16, 2000, 200_000
# TPE's time grows with its history, so in a long search it sees only the best and the latest trials.
_BEST, _LATEST = 25, 125

Origin = Literal["random", "tpe", "grid"]


class Proposal(NamedTuple):
    point: Point
    config: TrialConfig
    origin: Origin


def _distribution(axis: Range) -> BaseDistribution:
    if axis.kind == "choice":
        return CategoricalDistribution(list(axis.steps))
    if axis.kind == "int":
        return IntDistribution(axis.low, axis.high)
    return FloatDistribution(axis.low, axis.high, log=axis.kind == "log_uniform")


class Sampler:
    def __init__(self, arm: str, region: Region, search: Search, objective: Metric) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.arm, self.region, self.search, self.objective = arm, region, search, objective
        self.distributions = {path: _distribution(axis) for path, axis in region.ranges.items()}

    def propose(self, history: Sequence[Trial]) -> Proposal | None:
        """The first candidate that is valid and new, or None if the arm is used up."""
        tried = {trial.config_id for trial in history}
        for point, origin in self._candidates(history):
            try:
                config = self.region.config(point)
            except ValueError:
                continue
            if config.id not in tried:
                return Proposal(point, config, origin)
        return None

    def told(self, trial: Trial) -> FrozenTrial:
        """The trial as Optuna should know it. A stopped one is never complete with its early score."""
        state, value, rungs = TrialState.RUNNING, None, {}
        if trial.outcome == "completed":
            state, value = TrialState.COMPLETE, self.objective.cost(trial.objective or 0.0)
        elif trial.finished:  # a pruned trial without a rung ranks last, so TPE avoids what diverges or fails
            state = TrialState.PRUNED
            rungs = {n: self.objective.cost(v) for n, v in trial.rungs.items() if trial.outcome == "pruned"}
        return optuna.trial.create_trial(
            state=state,
            value=value,
            params=trial.point,
            distributions=self.distributions,
            intermediate_values=rungs,
        )

    def _candidates(self, history: Sequence[Trial]) -> Iterator[tuple[Point, Origin]]:
        seed, size = key(self.search.seed, self.arm, len(history)) % 2**32, self.region.grid_size
        if self.search.sampler == "grid":
            yield from ((point, "grid") for point in self._shuffled_grid(len(history)))
            return
        if self.search.sampler == "tpe" and sum(trial.finished for trial in history) >= self.search.startup_trials:
            study = optuna.create_study(sampler=self._tpe(seed))
            study.add_trials(map(self.told, self._informative(history)))
            for _ in range(_MODEL_TRIES):
                asked = study.ask(self.distributions)
                yield asked.params, "tpe"
                study.tell(asked, state=TrialState.PRUNED)  # it was invalid or a repeat: look elsewhere
        elif self.search.sampler == "tpe":
            yield self._spread(len(history), random.Random(seed)), "random"
        generator = random.Random(seed)
        for _ in range(min(_RANDOM_TRIES, 10 * size) if self.region.discrete else _RANDOM_TRIES):
            yield self.region.sample(generator), "random"
        yield from ((point, "random") for point in self._shuffled_grid(0))

    def _spread(self, number: int, generator: random.Random) -> Point:
        """A point of a Latin hypercube, so that a few starting trials cover each range from end to end."""
        count, point = self.search.startup_trials, {}
        for path, axis in self.region.ranges.items():
            strata = random.Random(key(self.search.seed, self.arm, path, number // count)).sample(range(count), count)
            stratum = strata[number % count]
            few = axis.discrete and len(axis.steps) <= count  # then each value gets its turn
            point[path] = axis.at((stratum + (0.5 if few else generator.random())) / count)
        return point

    def _tpe(self, seed: int) -> optuna.samplers.TPESampler:
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)

    def _informative(self, history: Sequence[Trial]) -> list[Trial]:
        earlier = (trial for trial in history[:-_LATEST] if trial.outcome == "completed")
        best = sorted(earlier, key=lambda trial: self.objective.cost(trial.objective or 0.0))[:_BEST]
        return [*best, *history[-_LATEST:]]

    def _shuffled_grid(self, start: int) -> Iterator[Point]:
        """Every point once, in an order that leaves no setting unvaried when the search ends early."""
        size = self.region.grid_size
        stride = int(size * 0.618) + key(self.search.seed, self.arm) % (1 + size // 8)
        while math.gcd(stride, size) != 1:
            stride += 1
        for index in range(start, min(size, start + _GRID_TRIES)):
            yield self.region.grid_point(index * stride % size)
