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
    def __init__(self, study: Study, name: str, files: Files, trials: list[Trial]) -> None:
        self.study = study
        self.name = name
        self.region = Region(study.contenders[name].arm, files)
        self.confirm = [trial for trial in trials if trial.phase == "confirm"]
        self._ids = {trial.id for trial in trials}
        self.rebuild_searches(trials)

    def rebuild_searches(self, trials: Iterable[Trial]) -> None:
        """From those of the trials that are its own, and count."""
        own = defaultdict(list)
        for trial in trials:
            if (trial.arm, trial.phase) == (self.name, "search") and not trial.superseded:
                own[trial.search].append(trial)
        self._searches = {
            number: SearchState(self.study, self.name, self.region, number, own[number]) for number in own
        }

    @property
    def has_ranges(self) -> bool:
        return bool(self.region.ranges)

    def search(self, number: int) -> SearchState:
        if number not in self._searches:
            self._searches[number] = SearchState(self.study, self.name, self.region, number, [])
        return self._searches[number]

    @property
    def confirming(self) -> dict[int, Trial]:
        """The confirm trials that count, by their seed's number."""
        return {trial.number: trial for trial in self.confirm if not trial.superseded}

    def searched(self, search: int) -> bool:
        return not self.has_ranges or self.search(search).done

    def has_completed(self) -> bool:
        return any(trial.outcome == "completed" for trial in self.confirming.values())

    def take_id(self, start: str, number: int, digits: int = 1) -> str:
        """The id with this number, or with the first free one beyond all of its kind if a superseded trial has that."""
        found = f"{start}{number:0{digits}d}"
        if found in self._ids:
            beyond = itertools.count(sum(name.startswith(start) for name in self._ids))
            found = next(name for each in beyond if (name := f"{start}{each:0{digits}d}") not in self._ids)
        self._ids.add(found)
        return found
