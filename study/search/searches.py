"""What the planner knows of one arm: its searches, and its confirm trials."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from search_spaces.spec.ladder import search_name
from search_spaces.spec.region import Region
from study.record.entries import Study, Trial
from study.record.standings import finalist, winner
from study.search.asha import Rungs
from study.search.sampler import Sampler
from tasks.reading.files import Files


class SearchState:
    """One of an arm's independent searches, with its own history for TPE and its own rungs."""

    def __init__(self, study: Study, arm: str, region: Region, number: int, trials: list[Trial]) -> None:
        self.study = study
        self.number = number
        self.name = search_name(arm, number)
        self.sampler = Sampler(self.name, region, study.space.search, study.objective)
        self.trials = trials
        self.winner = winner(trials, study.objective)
        self.rungs = Rungs(study.space.asha) if study.space.asha else None
        for trial in trials:
            if self.rungs and trial.outcome != "diverged":
                for rung, value in trial.rungs.items():
                    self.rungs.add(rung, study.objective.cost(value))

    @property
    def wants_proposals(self) -> bool:
        return len(self.trials) < self.study.space.search.trials_per_arm and self.name not in self.study.exhausted

    @property
    def done(self) -> bool:
        return not self.wants_proposals and all(trial.finished for trial in self.trials)

    @property
    def finalist(self) -> Trial | None:
        return finalist(self.trials, self.study)


class ArmState:
    """One arm's searches and confirm trials."""

    def __init__(self, study: Study, name: str, files: Files, trials: list[Trial]) -> None:
        self.study = study
        self.name = name
        self.region = Region(study.contenders[name].arm, files)
        self.confirm = [trial for trial in trials if trial.phase == "confirm"]
        self._ids = {trial.id for trial in trials}
        self.rebuild_searches(trials)

    def rebuild_searches(self, trials: Iterable[Trial]) -> None:
        """Builds the searches anew from this arm's search trials among `trials`, without the superseded ones."""
        by_search = defaultdict(list)
        for trial in trials:
            if (trial.arm, trial.phase) == (self.name, "search") and not trial.superseded:
                by_search[trial.search].append(trial)
        self._searches = {
            number: SearchState(self.study, self.name, self.region, number, by_search[number]) for number in by_search
        }

    @property
    def has_ranges(self) -> bool:
        return bool(self.region.ranges)

    def search(self, number: int) -> SearchState:
        if number not in self._searches:
            self._searches[number] = SearchState(self.study, self.name, self.region, number, [])
        return self._searches[number]

    @property
    def confirm_by_seed(self) -> dict[int, Trial]:
        """The confirm trials that are not superseded, by the number of their seed."""
        return {trial.number: trial for trial in self.confirm if not trial.superseded}

    def searched(self, search: int) -> bool:
        """Whether the search with this number has ended. True for an arm with nothing to search."""
        return not self.has_ranges or self.search(search).done

    def has_completed(self) -> bool:
        return any(trial.outcome == "completed" for trial in self.confirm_by_seed.values())

    def take_id(self, prefix: str, number: int, digits: int = 1) -> str:
        """Reserves the id of `prefix` and `number`, such as `looped-s007`.

        A superseded trial may have that id. The new trial then gets the first free number from the count of ids with
        this prefix onwards.
        """
        trial_id = f"{prefix}{number:0{digits}d}"
        later_numbers = itertools.count(sum(taken.startswith(prefix) for taken in self._ids))
        while trial_id in self._ids:
            trial_id = f"{prefix}{next(later_numbers):0{digits}d}"
        self._ids.add(trial_id)
        return trial_id
