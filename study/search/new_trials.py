"""Makes a study's next trial: a proposal of some search, or a winner's run on a fresh seed."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from search_spaces.spec.region import Point
from search_spaces.spec.trial import TrialConfig
from study.record.entries import Donor, Study, Trial
from study.record.ledger import Ledger
from study.record.schedule import Schedule
from study.search.searches import ArmState
from tasks.draws import key

_FIRST_SEARCH_SEED = 2**30  # above every confirm seed


class _Group(NamedTuple):
    """The trials of one repeat at one budget, over all arms."""

    repeat: int
    seeds: dict[ArmState, list[int]]
    """The numbers of each arm's confirm trials."""


class NewTrials:
    """Creates the trials that a schedule calls for, one at a time."""

    def __init__(self, study: Study, arms: dict[str, ArmState], ledger: Ledger) -> None:
        self.study = study
        self.space = study.space
        self.arms = arms
        self.ledger = ledger
        self._confirm_plan = study.confirm_plan
        self._schedule: Schedule | None = None
        self._open_groups: list[_Group] = []

    def _use_schedule(self, schedule: Schedule) -> None:
        """Orders the schedule's work by repeat, and in a repeat the full budget first.

        That order gives every family a test score early.
        """
        if schedule is self._schedule:
            return
        self._schedule = schedule
        contenders = self.study.contenders
        shares = list(dict.fromkeys(contender.share for contender in contenders.values()))
        groups: dict[tuple[int, int], dict[ArmState, list[int]]] = defaultdict(lambda: defaultdict(list))
        for name, numbers in schedule.seeds.items():
            budget_index = shares.index(contenders[name].share)
            for number in sorted(numbers):
                repeat = self._confirm_plan[number]
                groups[repeat, budget_index][self.arms[name]].append(number)
        self._open_groups = [_Group(repeat, groups[repeat, budget_index]) for repeat, budget_index in sorted(groups)]

    def any_left(self, schedule: Schedule) -> bool:
        self._use_schedule(schedule)
        return any(self._arms_to_search(group) or self._unconfirmed(group) for group in self._open_groups)

    def next(self, schedule: Schedule) -> Trial | None:
        """The next trial to train, or None if none can start before a running one ends, or none is left."""
        self._use_schedule(schedule)
        for group in list(self._open_groups):
            if trial := self._propose(group) or self._confirm(group):
                return trial
            if all(arm.searched(group.repeat) for arm in group.seeds) and not self._unconfirmed(group):
                self._open_groups.remove(group)  # only a new schedule can give it work again
        return None

    def _donors(self, arm: ArmState, number: int) -> list[Donor] | None:
        """The checkpoints that the arm borrows from its donors' confirm trials with this seed number.

        None if one of those trials is not done yet.
        """
        donors = []
        for source in arm.region.arm.donors():
            donor = self.arms[source.arm or ""]
            trial = donor.confirm_by_seed.get(number)
            if trial is None or not trial.scores or not donor.searched(trial.search):
                return None
            # A donor that was trained before it had a borrower has no marked checkpoint, so its last one is used.
            marked = [stored for stored in trial.checkpoints if source.at in stored.borrowed_at]
            stored = (marked or trial.checkpoints)[-1]
            if not marked:
                stored.borrowed_at = [*stored.borrowed_at, source.at]
                self.ledger.put_trials(trial)
            donors.append(Donor(arm=donor.name, at=source.at, trial=trial.id, checkpoint=stored))
        return donors

    def _donors_of_search(self, arm: ArmState, search: int) -> list[Donor] | None:
        """The donors for a search's trials: those of the search's first seed for which no donor has failed."""
        for number in (number for number, owner in enumerate(self._confirm_plan) if owner == search):
            trials = [self.arms[source.arm or ""].confirm_by_seed.get(number) for source in arm.region.arm.donors()]
            if not any(trial and trial.outcome == "failed" for trial in trials):
                return self._donors(arm, number)
        return None

    def _arms_to_search(self, group: _Group) -> list[ArmState]:
        return [arm for arm in group.seeds if arm.has_ranges and arm.search(group.repeat).wants_proposals]

    def _propose(self, group: _Group) -> Trial | None:
        """A new search trial for the group's arm that has had the fewest, or None if no arm can start one."""
        repeat = group.repeat
        for arm in sorted(self._arms_to_search(group), key=lambda arm: len(arm.search(repeat).trials)):
            search = arm.search(repeat)
            donors = self._donors_of_search(arm, repeat)
            if donors is None:
                continue
            proposal = search.sampler.propose(search.trials)
            if proposal is None:
                self.study.exhausted.append(search.name)
                self.ledger.put_study(self.study)
                continue
            number = len(search.trials)
            trial = self._create(
                arm,
                proposal.point,
                proposal.config,
                id=arm.take_id(f"{search.name}-s", number, digits=3),
                phase="search",
                search=repeat,
                number=number,
                seed=_FIRST_SEARCH_SEED + key(self.space.search.seed, search.name, number) % _FIRST_SEARCH_SEED,
                origin=proposal.origin,
                donors=donors,
            )
            search.trials.append(trial)
            return trial
        return None

    def _unconfirmed(self, group: _Group) -> list[tuple[ArmState, int]]:
        """The arm and the seed number of each missing confirm trial whose search has a finalist.

        The arm with the fewest confirm trials comes first.
        """
        missing = []
        for arm in sorted(group.seeds, key=lambda arm: len(arm.confirm)):
            confirm_by_seed = arm.confirm_by_seed
            numbers = [number for number in group.seeds[arm] if number not in confirm_by_seed]
            if numbers and (not arm.has_ranges or arm.search(group.repeat).finalist):
                missing += [(arm, number) for number in numbers]
        return missing

    def _confirm(self, group: _Group) -> Trial | None:
        """A new confirm trial for an arm whose search has ended and whose donors are ready, if there is one."""
        for arm, number in self._unconfirmed(group):
            donors = self._donors(arm, number)
            if donors is not None and arm.searched(group.repeat):
                return self._create_confirm(arm, number, donors)
        return None

    def _create_confirm(self, arm: ArmState, number: int, donors: list[Donor]) -> Trial:
        search = self._confirm_plan[number] if arm.has_ranges else 0
        finalist = arm.search(search).finalist if arm.has_ranges else None
        point = finalist.point if finalist else {}
        config = arm.region.config(point)
        added_after_a_look = number >= (self.study.seeds_at_first_look or len(self._confirm_plan))
        trial = self._create(
            arm,
            point,
            config,
            id=arm.take_id(f"{arm.name}-c", number),
            phase="confirm",
            search=search,
            number=number,
            seed=1000 * self.space.search.seed + number,
            origin="winner" if finalist else "fixed",
            donors=donors,
            late=added_after_a_look,
        )
        arm.confirm.append(trial)
        return trial

    def _create(self, arm: ArmState, point: Point, config: TrialConfig, **identity: Any) -> Trial:
        return Trial(
            arm=arm.name,
            point=point,
            config=config.model_dump(mode="json"),
            config_id=config.id,
            settings=config.settings(),
            parameters=config.parameters,
            budget_flops=config.flops,
            created=time.time(),
            **identity,
        )
