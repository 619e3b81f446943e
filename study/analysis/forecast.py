"""Estimates the FLOPs or worker seconds that a study still needs, from what its trials have cost so far."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from statistics import fmean

from search_spaces.spec.ladder import search_name
from search_spaces.spec.region import Region
from study.analysis.widths import asked_of, runs_needed
from study.record.entries import Study, Trial
from study.record.schedule import Schedule, repeats_for
from study.record.standings import standings
from tasks.reading.files import Files

TrialCost = Callable[[Trial], float]
"""Gives a trial's cost, such as its FLOPs or its seconds. The forecast is in the same unit."""


class Forecast:
    """The cost of the training that a study has left. The total is `planned()` plus `unplanned()`."""

    def __init__(self, study: Study, trials: Collection[Trial], cost: TrialCost) -> None:
        """`study` may ask for more than the study that produced `trials`, as it does to price a next step."""
        self._study = study
        self._trials = trials
        self._contenders = study.contenders
        self._schedule = Schedule(study, trials)
        valid_trials = [trial for trial in trials if not trial.superseded and trial.arm in self._contenders]
        self._full_budget_costs: dict[tuple[str, str], list[float]] = defaultdict(list)  # by family and phase
        searches: Counter[tuple[str, str]] = Counter()
        for trial in valid_trials:
            family, share, _ = self._contenders[trial.arm]
            if trial.kept:
                self._full_budget_costs[family, trial.phase].append(cost(trial) / share)
            if trial.phase == "search" and search_name(trial.arm, trial.search) in study.exhausted:
                searches[family, search_name(trial.arm, trial.search)] += 1
        # A search that has tried every configuration shows how many configurations its family has.
        self._exhausted_sizes = {family: count for (family, _), count in searches.items()}

    def planned(self) -> float:
        """The cost of the remaining trials that the study is sure to need."""
        total = 0.0
        for row in standings(self._study, self._trials):
            family = self._contenders[row.arm].family
            by_search = Counter(trial.search for trial in row.search if trial.kept)
            to_search = {
                search: max(0, self._search_size(family) - by_search[search])
                for search in self._schedule.searches(row.arm)
            }
            to_confirm: float = row.confirm_planned - sum(trial.kept for trial in row.confirm)
            if row.search:
                # If a search continues, a new winner makes its confirm trials run again. The chance of that is about
                # the share of the search's trials that are still to come.
                to_confirm += sum(to_search.get(trial.search, 0) / self._search_size(family) for trial in row.confirm)
            total += row.share * sum(to_search.values()) * self._trial_cost(family, "search")
            total += row.share * to_confirm * self._trial_cost(family, "confirm")
        return total

    def unplanned(self) -> float:
        """The expected cost of finishing the climbs under way, and of the repeats that too wide intervals will add."""
        study = self._study
        total = 0.0
        climbed = self._shares_climbed()
        whole_climb = {}  # by family: the mean sum of budget shares in a finished climb
        for family, climbs in self._schedule.climbs.items():
            finished = [climbed[family, repeat] for repeat, climb in enumerate(climbs) if not climb.waits_at]
            under_way = [climbed[family, repeat] for repeat, climb in enumerate(climbs) if climb.waits_at]
            whole_climb[family] = fmean(finished or [0])
            shares_left = sum(max(0, whole_climb[family] - shares) for shares in under_way)
            total += shares_left * self._repeat_cost(family)
        for aim, asked in asked_of(study).items():
            for family, needed in runs_needed(study, self._trials, aim, asked, study.space.most_repeats).items():
                further_repeats = max(0, needed - repeats_for(study, aim, family))
                shares_per_repeat = whole_climb[family] if aim == "span" else 1
                total += further_repeats * self._repeat_cost(family) * shares_per_repeat
        return total

    def _shares_climbed(self) -> dict[tuple[str, int], float]:
        """For each (family, repeat), the sum of the budget shares at which its climb has trained or is about to."""
        plan = self._study.confirm_plan
        found: dict[tuple[str, int], float] = defaultdict(float)
        for arm, numbers in self._schedule.seeds.items():
            family, share, _ = self._contenders[arm]
            repeats = {plan[number] if family in self._schedule.searched else number for number in numbers}
            for repeat in repeats:
                is_only_for_the_tables = share == 1 and not self._has_climbed_to(family, repeat, arm)
                found[family, repeat] += 0 if is_only_for_the_tables else share
        return found

    def _has_climbed_to(self, family: str, repeat: int, arm: str) -> bool:
        climbs = self._schedule.climbs.get(family, [])
        if repeat >= len(climbs):
            return False
        return arm in climbs[repeat].rungs or arm == climbs[repeat].waits_at

    def _search_size(self, family: str) -> int:
        """The number of trials in one search of the family."""
        space = self._study.space
        region = Region(space.arms[family], Files())
        most = min(space.search.trials_per_arm, region.grid_size if region.discrete else math.inf)
        return self._exhausted_sizes.get(family, int(most))

    def _trial_cost(self, family: str, phase: str) -> float:
        """The mean cost of the family's trials in this phase, scaled to the full budget.

        If there has been no such trial, the mean over all trials stands in.
        """
        all_costs = [cost for costs in self._full_budget_costs.values() for cost in costs]
        return fmean(self._full_budget_costs.get((family, phase)) or all_costs or [0])

    def _repeat_cost(self, family: str) -> float:
        """The cost of one repeat at the full budget: a search, if the family has ranges, and one confirm trial."""
        search_trials = self._search_size(family) if family in self._schedule.searched else 0
        return search_trials * self._trial_cost(family, "search") + self._trial_cost(family, "confirm")
