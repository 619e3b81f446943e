"""A group of one family's confirm trials, and the summary of their scores as a mean with its interval."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.metrics import Metric
from study.analysis.formats import flops, form_for
from study.analysis.statistics import Estimate
from study.record.entries import Trial
from tasks.measures import Measure

_SOLVED_WITHIN = 0.01  # A shortcut solves a slice if it is within this share of the metric's range of the best score.


class Budgets(NamedTuple):
    """The smallest and the largest budget of some trials, in steps if all were given in steps, else in FLOPs."""

    least: float
    most: float
    unit: str

    @classmethod
    def of(cls, trials: Iterable[Trial]) -> "Budgets":
        trials = list(trials)
        are_in_steps = all("budget.steps" in trial.settings for trial in trials)
        amounts = [trial.settings["budget.steps"] if are_in_steps else trial.budget_flops for trial in trials]
        return cls(min(amounts), max(amounts), "steps" if are_in_steps else "training FLOPs")

    def __str__(self) -> str:
        ends = [f"{end:,}" if self.unit == "steps" else flops(end) for end in (self.least, self.most)]
        distinct_ends = dict.fromkeys(ends)
        unit = "step" if self.most == 1 else self.unit
        return f"{' to '.join(distinct_ends)} {unit}"


@dataclass(frozen=True, eq=False)
class Runs:
    """Confirm trials of one family that are summarized together.

    They are either the trials of one arm, or the trials at several budgets from which the family's cost was read.
    """

    arm: str
    """The arm's name, or the family's name if these are the runs that its cost was read from."""
    family: str
    units: list[list[Trial]]
    """The trials in statistically independent groups: one for each search if `repeated`, else one for each seed."""
    search: list[Trial]
    """The search trials from which the runs' configurations were chosen."""
    repeated: bool
    """Whether the family was searched more than once."""
    exact: bool = False
    """Whether the arm is deterministic, so that one run stands for all."""

    @property
    def trials(self) -> list[Trial]:
        return [trial for unit in self.units for trial in unit]

    @property
    def winners(self) -> list[Trial]:
        """One confirm trial of each search."""
        return list({(trial.arm, trial.search): trial for trial in self.trials}.values())

    @property
    def budgets(self) -> Budgets:
        return Budgets.of(self.trials)

    def search_of(self, winner: Trial) -> list[Trial]:
        """The trials of the search that chose this confirm trial's configuration."""
        return [trial for trial in self.search if (trial.arm, trial.search) == (winner.arm, winner.search)]

    def summary(self, metric: Metric) -> "Summary | None":
        """The metric's mean and interval over these runs, or None if no trial has a value for it."""
        units = [[trial.scores[metric.name] for trial in unit if metric.name in trial.scores] for unit in self.units]
        scores = [score for unit in units for score in unit]
        if not scores:
            return None
        with_shortcut = [score for score in scores if score.shortcut is not None]
        best_shortcut = min(with_shortcut, key=lambda score: metric.cost(score.shortcut or 0), default=None)
        return Summary(
            runs=self,
            metric=metric.name,
            measure=metric.measure,
            estimate=Estimate.of(metric.measure, [unit for unit in units if unit], self.exact),
            seeds=len(scores),
            examples=min(score.examples for score in scores),
            shortcut=fmean(score.shortcut or 0 for score in with_shortcut) if best_shortcut else None,
            shortcut_name=best_shortcut.shortcut_name if best_shortcut else None,
            trained_on=any(score.trained_on for score in scores),
        )


@dataclass(frozen=True)
class Summary:
    """One metric over a group of runs: its mean and interval, and the best shortcut's score."""

    runs: Runs
    metric: str
    measure: Measure
    estimate: Estimate
    seeds: int
    """The number of trials that have a value."""
    examples: int
    """The fewest examples that any of the trials was scored on."""
    shortcut: float | None
    shortcut_name: str | None
    trained_on: bool = False
    """Whether the scored examples include training examples."""

    @property
    def arm(self) -> str:
        return self.runs.arm

    @property
    def clears_shortcut(self) -> bool:
        """Whether the whole interval is better than the best shortcut's score. True if there is no shortcut."""
        if self.shortcut is None:
            return True
        worst = max(map(self.measure.cost, self.estimate.interval or self.estimate.sampling))
        return worst < self.measure.cost(self.shortcut)

    @property
    def can_be_judged(self) -> bool:
        """False if a shortcut all but solves the slice, because a model's score on it then shows nothing."""
        if self.shortcut is None or not self.measure.bounded:
            return True
        low, high = self.measure.bounds
        best_possible = min(low, high, key=self.measure.cost)
        return abs(self.shortcut - best_possible) > _SOLVED_WITHIN * (high - low)

    def __str__(self) -> str:
        """The mean and its interval, as in "0.912 [0.887, 0.937]", with a label if training examples were scored."""
        format_spec = form_for(self.estimate.mean, self.measure.bounds)
        mean = format(self.estimate.mean, format_spec)
        label = ", trained on" if self.trained_on else ""
        if self.estimate.interval is None:
            # If searches are repeated, the independent unit is a search, and one search may have several seeds.
            return f"{mean} (one {'seed' if self.seeds == 1 else 'search'}, no interval){label}"
        low, high = self.estimate.interval
        return f"{mean} [{low:{format_spec}}, {high:{format_spec}}]{label}"
