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
    """One repeat of the arms at one budget."""

    repeat: int
    seeds: dict[ArmState, list[int]]
    """The numbers of each arm's confirm trials."""


class NewTrials:
    def __init__(self, study: Study, arms: dict[str, ArmState], ledger: Ledger) -> None:
        self.study = study
        self.space = study.space
        self.arms = arms
        self.ledger = ledger
        self._confirm_plan = study.confirm_plan
        self._followed: Schedule | None = None
        self._open: list[_Group] = []

    def _follow(self, schedule: Schedule) -> None:
        """Repeat by repeat, and within one the full budget first, so that every family has a test score early."""
        if schedule is self._followed:
            return
        self._followed = schedule
        contenders = self.study.contenders
        places = {share: place for place, share in enumerate(dict.fromkeys(each.share for each in contenders.values()))}
        groups: dict[tuple[int, int], dict[ArmState, list[int]]] = defaultdict(lambda: defaultdict(list))
        for name, numbers in schedule.seeds.items():
            for number in sorted(numbers):
                groups[self._confirm_plan[number], places[contenders[name].share]][self.arms[name]].append(number)
        self._open = [_Group(repeat, groups[repeat, place]) for repeat, place in sorted(groups)]

    def any_left(self, schedule: Schedule) -> bool:
        self._follow(schedule)
        return any(self._proposing(group) or self._unconfirmed(group) for group in self._open)

    def next(self, schedule: Schedule) -> Trial | None:
        self._follow(schedule)
        for group in list(self._open):
            if trial := self._propose(group) or self._confirm(group):
                return trial
            if all(arm.searched(group.repeat) for arm in group.seeds) and not self._unconfirmed(group):
                self._open.remove(group)  # only a new schedule can give it work again
        return None

    def _donors(self, arm: ArmState, number: int) -> list[Donor] | None:
        """What the arm borrows from its donors' confirm trials of this number. None while one is not done."""
        donors = []
        for source in arm.region.arm.donors():
            donor = self.arms[source.arm or ""]
            trial = donor.confirming.get(number)
            if trial is None or not trial.scores or not donor.searched(trial.search):
                return None
            # A donor that was trained before it had a borrower has marked none, and is borrowed from at its end.
            marked = [stored for stored in trial.checkpoints if source.at in stored.borrowed_at]
            stored = (marked or trial.checkpoints)[-1]
            if not marked:
                stored.borrowed_at = [*stored.borrowed_at, source.at]
                self.ledger.put_trials(trial)
            donors.append(Donor(arm=donor.name, at=source.at, trial=trial.id, checkpoint=stored))
        return donors

    def _donors_of_search(self, arm: ArmState, search: int) -> list[Donor] | None:
        """Those of the search's first seed whose donors have not failed."""
        for number in (number for number, owner in enumerate(self._confirm_plan) if owner == search):
            trials = [self.arms[source.arm or ""].confirming.get(number) for source in arm.region.arm.donors()]
            if not any(trial and trial.outcome == "failed" for trial in trials):
                return self._donors(arm, number)
        return None

    def _proposing(self, group: _Group) -> list[ArmState]:
        return [arm for arm in group.seeds if arm.has_ranges and arm.search(group.repeat).wants_proposals]

    def _propose(self, group: _Group) -> Trial | None:
        repeat = group.repeat
        for arm in sorted(self._proposing(group), key=lambda arm: len(arm.search(repeat).trials)):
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
        """The lacking confirm trials that a search has a finalist for. The arm with the fewest comes first."""
        lacking = []
        for arm in sorted(group.seeds, key=lambda arm: len(arm.confirm)):
            confirming = arm.confirming
            numbers = [number for number in group.seeds[arm] if number not in confirming]
            if numbers and (not arm.has_ranges or arm.search(group.repeat).finalist):
                lacking += [(arm, number) for number in numbers]
        return lacking

    def _confirm(self, group: _Group) -> Trial | None:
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
