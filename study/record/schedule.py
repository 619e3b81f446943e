"""Which seeds each arm is to be confirmed on, and so which searches it is to run.

Without `confirm.span`, that is fixed. With it, a repeat climbs the ladder, and its scores say where it goes next.
So the ledger holds only how many repeats a family has been given.
"""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from search_spaces.spec.ladder import arm_name
from search_spaces.spec.paths import flatten, is_range
from search_spaces.spec.schema import Arm
from study.record.entries import Aim, Study, Trial


def searched_paths(arm: Arm) -> list[str]:
    """The paths of the arm's settings that are ranges."""
    return [path for path, value in flatten(arm.model_dump()).items() if is_range(value)]


def repeats_for(study: Study, aim: Aim, family: str) -> int:
    """How many of a family's repeats climb (`span`), or run at the full budget whatever they score (`width`)."""
    confirm = study.space.confirm
    only_for_the_tables = aim == "width" and confirm.span and not confirm.width
    first = confirm.seeds if only_for_the_tables else study.space.first_repeats
    return max(first, study.repeats.get(aim, {}).get(family, 0))


class Climb(NamedTuple):
    """How far one repeat of a family has come on the ladder."""

    rungs: dict[str, list[Trial]]
    """The confirm trials of each arm at which the repeat has its score."""
    waits_at: str | None
    """The arm at which the repeat needs its next score. None once its cost is known."""


class Schedule:
    """The confirm seeds that each arm is due, given the study's trials so far."""

    def __init__(self, study: Study, trials: Iterable[Trial]) -> None:
        self._study = study
        self._plan = study.confirm_plan
        self._contenders = study.contenders
        self._metric = study.verdict_metric
        self.searched = {family for family, arm in study.space.arms.items() if searched_paths(arm)}
        self._seeds_of_search = defaultdict(list)
        for number, search in enumerate(self._plan):
            self._seeds_of_search[search].append(number)

        self.seeds: dict[str, set[int]] = {arm: set() for arm in self._contenders}
        """The numbers of the confirm trials that each arm is to have."""
        self._confirm_trials: dict[tuple[str, int], Trial] = {}
        for trial in trials:
            if not trial.superseded and trial.arm in self.seeds:
                self._note_begun(trial)
        self.unselected = self._unselected()
        """The seeds that each arm gets whatever any trial scores, which makes them an unbiased sample."""
        self.climbs: dict[str, list[Climb]] = {}
        for arm, numbers in self.unselected.items():
            self._add(arm, numbers)
        if study.space.confirm.span:
            self.climbs = {
                family: [self._climb(family, repeat) for repeat in range(repeats_for(study, "span", family))]
                for family in study.space.arms
            }

    def searches(self, arm: str) -> set[int]:
        """The numbers of the searches that the arm is due."""
        is_searched = self._contenders[arm].family in self.searched
        return {self._plan[number] for number in self.seeds[arm] if is_searched}

    def is_in_the_sample(self, trial: Trial) -> bool:
        """Whether a confirm trial describes its arm.

        A trial that a climb has added does not, if the arm has seeds that were not selected by a score.
        """
        return trial.arm not in self.unselected or trial.number in self.unselected[trial.arm]

    def _note_begun(self, trial: Trial) -> None:
        """Schedules the seed of an existing trial, so that whatever was begun is finished."""
        if trial.phase == "confirm":
            self._confirm_trials[trial.arm, trial.number] = trial
            self._add(trial.arm, [trial.number])
        else:
            self._add(trial.arm, self._seeds_of_search[trial.search][:1])

    def _add(self, arm: str, numbers: Iterable[int]) -> None:
        """Schedules these seeds for an arm and for its donors, as a borrower needs its donors' trials of each seed."""
        if new := set(numbers) - self.seeds[arm]:
            self.seeds[arm] |= new
            for donor in self._contenders[arm].donors:
                self._add(donor, new)

    def _unselected(self) -> dict[str, set[int]]:
        space = self._study.space
        found = {}
        for arm, (family, share, _) in self._contenders.items():
            if share == 1:
                repeats = repeats_for(self._study, "width", family)
            elif space.confirm.span:
                continue
            else:
                repeats = space.first_repeats
            if family in self._study.scored_once:
                searches = range(repeats if family in self.searched else 1)
                found[arm] = {self._seeds_of_search[search][0] for search in searches}
            else:
                found[arm] = {number for number, search in enumerate(self._plan) if search < repeats}
        return found

    def _climb(self, family: str, repeat: int) -> Climb:
        """Follows a repeat up the ladder until it reaches the target, and schedules each arm on the way.

        If it reaches the target at the lowest budget, it goes down instead, until it does not.
        """
        space = self._study.space
        numbers = self._seeds_of_search[repeat] if family in self.searched else [repeat]
        lowest = min([1.0, *space.ladder])
        shares = sorted([1.0, *space.ladder, *self._study.further_shares])
        place = shares.index(lowest)
        direction = 0  # -1 once it moves down the ladder, and 1 once it moves up
        rungs: dict[str, list[Trial]] = {}
        while place in range(len(shares)):
            arm = arm_name(family, shares[place])
            self._add(arm, numbers)
            trials = [self._confirm_trials[arm, number] for number in numbers if (arm, number) in self._confirm_trials]
            values = [trial.scores[self._metric.name].value for trial in trials if self._metric.name in trial.scores]
            if len(values) < len(numbers):
                return Climb(rungs, waits_at=arm)
            rungs[arm] = trials
            reached = self._metric.cost(fmean(values)) <= self._metric.cost(space.confirm.target or 0)
            next_direction = -1 if reached else 1
            if next_direction == -direction:
                break
            direction = next_direction
            place += direction
        return Climb(rungs, waits_at=None)


def most_work(study: Study, trials: Iterable[Trial]) -> dict[str, tuple[int, int]]:
    """The most searches and confirm trials that each arm can come to have."""
    schedule = Schedule(study, trials)
    confirm = study.space.confirm
    most = {}
    for arm, (family, share, _) in study.contenders.items():
        most[arm] = (len(schedule.searches(arm)), len(schedule.seeds[arm]))
        if confirm.span or (confirm.width and share == 1):
            searches = study.space.most_repeats if family in schedule.searched else 0
            most[arm] = (searches, max(1, searches) if family in study.scored_once else len(study.confirm_plan))
    return most
