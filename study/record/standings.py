"""Where each arm stands: its winner so far, and how much of its work is done."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from search_spaces.spec.metrics import Metric
from search_spaces.spec.paths import flatten, is_range, within
from search_spaces.spec.schema import Arm
from study.record.entries import Study, Trial

_MOST_OVERHEAD_SECONDS = 2.0  # a longer gap in a trial is an interruption


def searched_paths(arm: Arm) -> list[str]:
    return [path for path, value in flatten(arm.model_dump()).items() if is_range(value)]


def chosen(trial: Trial, arm: Arm) -> dict[str, Any]:
    """The trial's values of the settings that its arm searches."""
    paths = searched_paths(arm)
    return {path: value for path, value in trial.settings.items() if within(path, paths)}


def brief(settings: dict[str, Any]) -> str:
    """Such as `depth=2 lr=0.0042`."""
    short = Counter(path.rpartition(".")[2] for path in settings)
    return " ".join(
        f"{name if short[name := path.rpartition('.')[2]] == 1 else path}="
        + (f"{value:.3g}" if isinstance(value, float) else str(value).lower())
        for path, value in settings.items()
    )


def winner(trials: Iterable[Trial], objective: Metric) -> Trial | None:
    """The best search trial that trained to the end; of equals, the earliest."""
    completed = (trial for trial in trials if trial.phase == "search" and trial.outcome == "completed")
    return min(completed, key=lambda trial: (objective.cost(trial.objective or 0.0), trial.number), default=None)


@dataclass(frozen=True)
class Standing:
    arm: str
    search: list[Trial]
    confirm: list[Trial]
    """Those of the current winner."""
    search_planned: int
    confirm_planned: int
    winner: Trial | None

    @property
    def scored(self) -> list[Trial]:
        """The confirm trials that count. A diverged one does, at its last finite weights."""
        return [trial for trial in self.confirm if trial.scores and trial.finished]

    @property
    def example(self) -> Trial | None:
        """A trial with the winning configuration."""
        return self.confirm[0] if self.confirm else self.winner

    @property
    def planned(self) -> int:
        return self.search_planned + self.confirm_planned

    @property
    def done(self) -> float:
        """In trials."""
        return sum(1 if trial.finished else trial.progress for trial in self.search + self.confirm)

    def mean(self, metric: str) -> float | None:
        values = [trial.scores[metric].value for trial in self.scored if metric in trial.scores]
        return fmean(values) if values else None

    def count(self, outcome: str) -> int:
        return sum(trial.outcome == outcome for trial in self.search + self.confirm)


def standings(study: Study, trials: Iterable[Trial]) -> list[Standing]:
    space = study.space
    phases: dict[str, dict[str, list[Trial]]] = {arm: {"search": [], "confirm": []} for arm in space.arms}
    for trial in trials:
        if not trial.superseded:
            phases[trial.arm][trial.phase].append(trial)
    found = []
    for arm, own in phases.items():
        searching = searched_paths(space.arms[arm]) and arm not in study.exhausted
        planned = space.search.trials_per_arm if searching else len(own["search"])
        best = winner(own["search"], study.objective)
        found.append(Standing(arm, own["search"], own["confirm"], planned, space.confirm.seeds, best))
    return found


def asha_savings(trials: Iterable[Trial]) -> tuple[int, float, float]:
    """How many trials were stopped, the FLOPs that they did not spend, and that as a share of the search's."""
    search = [trial for trial in trials if trial.phase == "search"]
    stopped = [trial for trial in search if trial.outcome == "pruned"]
    saved = sum(max(0.0, trial.budget_flops - trial.flops) for trial in stopped)
    return len(stopped), saved, saved / ((saved + sum(trial.flops for trial in search)) or 1)


def seconds_left(table: list[Standing], workers: int) -> float | None:
    """From the pace of each arm so far, and the share of the budget that its search trials have used."""

    def pace(trials: list[Trial]) -> float | None:
        progress = sum(trial.progress for trial in trials)
        return sum(trial.seconds for trial in trials) / progress if progress > 0.02 else None

    every = [trial for row in table for trial in row.search + row.confirm]
    if (overall := pace(every)) is None:
        return None
    gaps = [trial.ended - trial.created - trial.seconds for trial in every if trial.ended and trial.finished]
    overhead = min(max(0.0, median(gaps or [0])), _MOST_OVERHEAD_SECONDS)  # which is most of a tiny trial's time
    left = overhead * (sum(row.planned for row in table) - len(every))
    for row in table:
        trials, ended = row.search + row.confirm, [trial.progress for trial in row.search if trial.finished]
        unstarted = (row.search_planned - len(row.search)) * fmean([1, *ended]) + row.confirm_planned - len(row.confirm)
        unfinished = sum(1 - trial.progress for trial in trials if not trial.finished)
        left += (unstarted + unfinished) * (pace(row.confirm) or pace(trials) or overall)
    return left / max(1, workers)
