"""Where each arm stands: its winner so far, and how much of its work is done."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from search_spaces.spec.ladder import search_name
from search_spaces.spec.metrics import Metric
from search_spaces.spec.paths import flatten, within
from search_spaces.spec.schema import Arm
from study.record.entries import Study, Trial
from study.record.schedule import Schedule, searched_paths

_MOST_OVERHEAD_SECONDS = 2.0  # a longer gap in a trial is an interruption


def chosen(trial: Trial, arm: Arm) -> dict[str, Any]:
    """The trial's values of the settings that its arm searches."""
    paths = searched_paths(arm)
    values = {path: value for path, value in trial.settings.items() if within(path, paths)}
    unset = [path for path, value in flatten(trial.config).items() if value is None and path in paths]
    return values | dict.fromkeys(unset)


def brief(settings: dict[str, Any]) -> str:
    """Settings in one line, such as `depth=2 lr=0.0042`. A setting keeps its path only if its name is ambiguous."""
    names = {path: path.rpartition(".")[2] for path in settings}
    uses = Counter(names.values())
    words = []
    for path, value in settings.items():
        name = names[path] if uses[names[path]] == 1 else path
        if value is None:
            text = "null"
        elif isinstance(value, float):
            text = f"{value:.3g}"
        else:
            text = str(value).lower()
        words.append(f"{name}={text}")
    return " ".join(words)


def final_costs(trials: Iterable[Trial], objective: Metric) -> dict[str, float]:
    """The objective of each completed search trial by id, with the sign that makes lower better.

    An undefined objective may be the best or the worst. So if any trial has one, all are ranked by validation loss.
    """
    completed = [trial for trial in trials if trial.phase == "search" and trial.outcome == "completed"]
    costs = {trial.id: objective.cost(trial.objective) for trial in completed if trial.objective is not None}
    if len(costs) == len(completed):
        return costs
    return {trial.id: trial.validation_loss or 0.0 for trial in completed}


def winner(trials: Collection[Trial], objective: Metric) -> Trial | None:
    """The best search trial that trained to the end; of equals, the earliest."""
    costs = final_costs(trials, objective)
    completed = (trial for trial in trials if trial.id in costs)
    return min(completed, key=lambda trial: (costs[trial.id], trial.number), default=None)


def finalist(trials: Collection[Trial], study: Study) -> Trial | None:
    """The trial of one search whose configuration is confirmed once that search is done.

    Among repeats, a search whose trials all diverged is an outcome like any other. Dropping it would flatter the arm,
    so the trial that got furthest stands for it.
    """
    best = winner(trials, study.objective)
    if best or study.space.first_repeats == 1:
        return best
    trained = [trial for trial in trials if trial.outcome in ("diverged", "pruned")]
    return max(trained, key=lambda trial: trial.progress, default=None)


@dataclass(frozen=True)
class Standing:
    """An arm's trials that count, and how many are planned."""

    arm: str
    search: list[Trial]
    """The trials of all the arm's searches."""
    confirm: list[Trial]
    """The confirm trials of the searches' current winners, in the order of their seeds."""
    sample: list[Trial]
    """The confirm trials that describe the arm. See `Schedule.is_in_the_sample`."""
    search_planned: int
    confirm_planned: int
    best_search_trial: Trial | None
    """The best trial of all the arm's searches."""
    winner: Trial | None
    """The sample's first trial of the search that was best on validation. The arm's name stands for this trial."""
    repeated: bool = False
    """Whether the arm is searched more than once."""
    share: float = 1.0
    """The arm's share of the full budget."""
    exact: bool = False
    """Whether the arm's one configuration draws nothing at random, so that every run would have the same scores."""

    @property
    def scored(self) -> list[Trial]:
        """The confirm trials that count. A diverged one does, at its last finite weights."""
        return [trial for trial in self.sample if trial.scores and trial.finished]

    @property
    def units(self) -> dict[int, list[Trial]]:
        """The scored trials in the groups that are independent: by search if it is repeated, else by seed."""
        groups = defaultdict(list)
        for trial in self.scored:
            groups[trial.search if self.repeated else trial.number].append(trial)
        return dict(groups)

    @property
    def example(self) -> Trial | None:
        """A trial with the winning configuration."""
        return self.winner or self.best_search_trial

    @property
    def planned(self) -> int:
        return self.search_planned + self.confirm_planned

    @property
    def done(self) -> float:
        """The number of trials that are done. An unfinished trial counts by its progress."""
        return sum(1 if trial.finished else trial.progress for trial in self.search + self.confirm)

    def mean(self, metric: str) -> float | None:
        """The metric's mean over the arm's units, or None if no trial has it."""
        means = []
        for unit in self.units.values():
            if values := [trial.scores[metric].value for trial in unit if metric in trial.scores]:
                means.append(fmean(values))
        return fmean(means) if means else None

    def count(self, outcome: str) -> int:
        return sum(trial.outcome == outcome for trial in self.search + self.confirm)


def standings(study: Study, trials: Collection[Trial]) -> list[Standing]:
    """The standing of every arm, at every budget."""
    by_arm_and_phase = defaultdict(list)
    for trial in trials:
        if not trial.superseded:
            by_arm_and_phase[trial.arm, trial.phase].append(trial)
    schedule = Schedule(study, trials)
    repeated = study.space.first_repeats > 1
    found = []
    for arm, (family, share, _) in study.contenders.items():
        search = by_arm_and_phase[arm, "search"]
        confirm = sorted(by_arm_and_phase[arm, "confirm"], key=lambda trial: trial.number)
        in_the_sample = [trial for trial in confirm if schedule.is_in_the_sample(trial)]
        is_repeated = repeated and family in schedule.searched
        found.append(
            Standing(
                arm,
                search,
                confirm=confirm,
                search_planned=sum(_planned_in_search(study, arm, number, search) for number in schedule.searches(arm)),
                confirm_planned=len(schedule.seeds[arm]),
                best_search_trial=winner(search, study.objective),
                winner=_first_of_the_best_search(in_the_sample, search, study),
                repeated=is_repeated,
                share=share,
                sample=in_the_sample,
                exact=family in study.scored_once and not is_repeated,
            )
        )
    return found


def _first_of_the_best_search(confirm: list[Trial], search: list[Trial], study: Study) -> Trial | None:
    """The first confirm trial of the search that was best on validation. Scored trials are preferred."""
    candidates = [trial for trial in confirm if trial.scores] or confirm
    confirmed = {trial.search for trial in candidates}
    best = winner([trial for trial in search if trial.search in confirmed], study.objective)
    return next((trial for trial in candidates if best is None or trial.search == best.search), None)


def _planned_in_search(study: Study, arm: str, number: int, trials: list[Trial]) -> int:
    if search_name(arm, number) in study.exhausted:
        return sum(trial.search == number for trial in trials)
    return study.space.search.trials_per_arm


def asha_savings(trials: Iterable[Trial]) -> tuple[int, float, float]:
    """How many trials were stopped, the FLOPs that they did not spend, and that as a share of the search's."""
    search = [trial for trial in trials if trial.phase == "search"]
    stopped = [trial for trial in search if trial.outcome == "pruned"]
    saved = sum(max(0.0, trial.budget_flops - trial.flops) for trial in stopped)
    without_stopping = saved + sum(trial.flops for trial in search)
    return len(stopped), saved, saved / (without_stopping or 1)


def share_done(table: list[Standing]) -> float:
    """The share of the study's planned work that is done. Each trial is weighted by its share of the full budget."""
    return sum(row.done * row.share for row in table) / sum(row.planned * row.share for row in table)


def _seconds_per_budget(trials: list[Trial], budgets: float) -> float | None:
    """The seconds that the trials took for each whole budget, or None if they have spent too little to tell."""
    return sum(trial.seconds for trial in trials) / budgets if budgets > 0.02 else None


def _progress(trials: list[Trial]) -> float:
    return sum(trial.progress for trial in trials)


def _budgets_left(trials: list[Trial], planned: int) -> float:
    """The work left, in whole budgets. A new trial is expected to use as much of its budget as earlier ones did."""
    used = [trial.progress for trial in trials if trial.finished]
    unstarted = (planned - len(trials)) * fmean([1, *used])
    return unstarted + sum(1 - trial.progress for trial in trials if not trial.finished)


def overhead_seconds(trials: Iterable[Trial]) -> float:
    """The median time that a trial takes outside its worker, which is most of a tiny trial's time."""
    gaps = [trial.ended - trial.created - trial.seconds for trial in trials if trial.ended and trial.finished]
    return min(max(0.0, median(gaps or [0])), _MOST_OVERHEAD_SECONDS)


def seconds_left(table: list[Standing], workers: int) -> float | None:
    """An estimate of the time until the study ends, from each arm's pace so far. None if it is too early.

    Confirm trials have a pace of their own, as they are also scored on the test split.
    """
    every = [trial for row in table for trial in row.search + row.confirm]
    full_budget_pace = _seconds_per_budget(every, sum(_progress(row.search + row.confirm) * row.share for row in table))
    if full_budget_pace is None:
        return None
    left = overhead_seconds(every) * (sum(row.planned for row in table) - len(every))
    for row in table:
        own = row.search + row.confirm
        arms_pace = _seconds_per_budget(own, _progress(own)) or full_budget_pace * row.share
        for trials, planned in ((row.search, row.search_planned), (row.confirm, row.confirm_planned)):
            left += _budgets_left(trials, planned) * (_seconds_per_budget(trials, _progress(trials)) or arms_pace)
    return left / max(1, workers)
