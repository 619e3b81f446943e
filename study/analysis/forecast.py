"""What a study has still to train, in FLOPs or in its workers' seconds, by what its trials have cost so far."""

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

Cost = Callable[[Trial], float]


class Forecast:
    def __init__(self, study: Study, trials: Collection[Trial], cost: Cost) -> None:
        """`study` may be one that asks for more than the study which the trials are of."""
        self._study = study
        self._trials = trials
        self._contenders = study.contenders
        self._schedule = Schedule(study, trials)
        self._counting = [trial for trial in trials if not trial.superseded and trial.arm in self._contenders]
        self._at_the_full_budget: dict[tuple[str, str], list[float]] = defaultdict(list)  # by family and phase
        searches: Counter[tuple[str, str]] = Counter()
        for trial in self._counting:
            family, share, _ = self._contenders[trial.arm]
            if trial.kept:
                self._at_the_full_budget[family, trial.phase].append(cost(trial) / share)
            if trial.phase == "search" and search_name(trial.arm, trial.search) in study.exhausted:
                searches[family, search_name(trial.arm, trial.search)] += 1
        self._configurations = {family: count for (family, _), count in searches.items()}  # where all have been tried

    def planned(self) -> float:
        """The trials that the study is sure to need."""
        total = 0.0
        for row in standings(self._study, self._trials):
            family = self._contenders[row.arm].family
            by_search = Counter(trial.search for trial in row.search if trial.kept)
            to_search = {
                search: max(0, self._search_size(family) - by_search[search])
                for search in self._schedule.searches(row.arm)
            }
            to_confirm: float = row.confirm_planned - sum(trial.kept for trial in row.confirm)
            # A search that goes on finds a new winner about as often as a trial of it is among the new ones.
            to_confirm += sum(
                to_search.get(each.search, 0) / self._search_size(family) for each in row.confirm if row.search
            )
            total += row.share * sum(to_search.values()) * self._trial(family, "search")
            total += row.share * to_confirm * self._trial(family, "confirm")
        return total

    def unplanned(self) -> float:
        """The rest of the climbs that are under way, and the repeats that the intervals' widths will call for."""
        total = 0.0
        climbed = self._shares_climbed()
        usual = {}
        for family, climbs in self._schedule.climbs.items():
            shares = [climbed[family, repeat] for repeat in range(len(climbs))]
            ended = [own for own, climb in zip(shares, climbs, strict=True) if not climb.waits_at]
            usual[family] = fmean(ended or [0])
            total += sum(
                max(0, usual[family] - own) for own, climb in zip(shares, climbs, strict=True) if climb.waits_at
            ) * self._repeat(family)
        for aim, asked in asked_of(self._study).items():
            for family, needed in runs_needed(
                self._study, self._trials, aim, asked, self._study.space.most_repeats
            ).items():
                further = max(0, needed - repeats_for(self._study, aim, family))
                total += further * self._repeat(family) * (usual[family] if aim == "span" else 1)
        return total

    def _shares_climbed(self) -> dict[tuple[str, int], float]:
        """For each family and repeat, the sum of the shares at which its climb has trained or is about to."""
        plan = self._study.confirm_plan
        found: dict[tuple[str, int], float] = defaultdict(float)
        for arm, numbers in self._schedule.seeds.items():
            family, share, _ = self._contenders[arm]
            for repeat in {plan[number] if family in self._schedule.searched else number for number in numbers}:
                is_only_for_the_tables = share == 1 and not self._has_climbed_to(family, repeat, arm)
                found[family, repeat] += 0 if is_only_for_the_tables else share
        return found

    def _has_climbed_to(self, family: str, repeat: int, arm: str) -> bool:
        climbs = self._schedule.climbs.get(family, [])[repeat : repeat + 1]
        return any(arm in climb.rungs or arm == climb.waits_at for climb in climbs)

    def _search_size(self, family: str) -> int:
        space = self._study.space
        region = Region(space.arms[family], Files())
        most = min(space.search.trials_per_arm, region.grid_size if region.discrete else math.inf)
        return self._configurations.get(family, int(most))

    def _trial(self, family: str, phase: str) -> float:
        """The cost of one at the full budget. Where there has been none, other trials stand for it."""
        every = [cost for costs in self._at_the_full_budget.values() for cost in costs]
        return fmean(self._at_the_full_budget.get((family, phase)) or every or [0])

    def _repeat(self, family: str) -> float:
        searching = self._search_size(family) * self._trial(family, "search") * (family in self._schedule.searched)
        return searching + self._trial(family, "confirm")
