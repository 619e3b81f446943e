"""Some confirm trials of one family, and their scores as a mean with its interval."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.metrics import Metric
from study.analysis.formats import flops, form_for
from study.analysis.statistics import Estimate
from study.record.entries import Trial
from tasks.measures import Measure

_SOLVED_WITHIN = 0.01


class Budgets(NamedTuple):
    """The least and the greatest budget of some trials. They are in steps only if all were given in steps."""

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
        ends = dict.fromkeys(f"{end:,}" if self.unit == "steps" else flops(end) for end in (self.least, self.most))
        return f"{' to '.join(ends)} {'step' if self.most == 1 else self.unit}"


@dataclass(frozen=True, eq=False)
class Runs:
    """Either an arm's, or those of several budgets that a family's cost was read from."""

    arm: str
    """The arm's name, or else the family's."""
    family: str
    units: list[list[Trial]]
    """The trials in groups that are independent: by search if it is repeated, and else by seed."""
    search: list[Trial]
    """The trials of the searches that chose them."""
    repeated: bool
    exact: bool = False
    """Whether one run stands for all, as nothing in it is random."""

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
        return [trial for trial in self.search if (trial.arm, trial.search) == (winner.arm, winner.search)]

    def summary(self, metric: Metric) -> "Summary | None":
        """None if no trial has a value."""
        units = [[trial.scores[metric.name] for trial in unit if metric.name in trial.scores] for unit in self.units]
        scores = [score for unit in units for score in unit]
        if not scores:
            return None
        with_shortcut = [score for score in scores if score.shortcut is not None]
        best = min(with_shortcut, key=lambda score: metric.cost(score.shortcut or 0), default=None)
        return Summary(
            runs=self,
            metric=metric.name,
            measure=metric.measure,
            estimate=Estimate.of(metric.measure, [unit for unit in units if unit], self.exact),
            seeds=len(scores),
            examples=min(score.examples for score in scores),
            shortcut=fmean(score.shortcut or 0 for score in with_shortcut) if best else None,
            shortcut_name=best.shortcut_name if best else None,
            trained_on=any(score.trained_on for score in scores),
        )


@dataclass(frozen=True)
class Summary:
    """One metric of some runs."""

    runs: Runs
    metric: str
    measure: Measure
    estimate: Estimate
    seeds: int
    examples: int
    shortcut: float | None
    shortcut_name: str | None
    trained_on: bool = False

    @property
    def arm(self) -> str:
        return self.runs.arm

    @property
    def clears_shortcut(self) -> bool:
        """Whether the whole interval is better than the best shortcut."""
        if self.shortcut is None:
            return True
        worst = max(map(self.measure.cost, self.estimate.interval or self.estimate.sampling))
        return worst < self.measure.cost(self.shortcut)

    @property
    def can_be_judged(self) -> bool:
        """A slice that a shortcut solves tells nothing of a model."""
        if self.shortcut is None or not self.measure.bounded:
            return True
        low, high = self.measure.bounds
        return abs(self.shortcut - min(low, high, key=self.measure.cost)) > _SOLVED_WITHIN * (high - low)

    def __str__(self) -> str:
        form = form_for(self.estimate.mean, self.measure.bounds)
        mean = format(self.estimate.mean, form)
        label = ", trained on" if self.trained_on else ""
        if self.estimate.interval is None:
            return f"{mean} (one {'seed' if self.seeds == 1 else 'search'}, no interval){label}"
        low, high = self.estimate.interval
        return f"{mean} [{low:{form}}, {high:{form}}]{label}"
