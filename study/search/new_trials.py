"""Makes a study's next trial: a proposal of some search, or a winner's run on a fresh seed."""

import time
from collections import defaultdict
from typing import Any

from search_spaces.spec.region import Point
from search_spaces.spec.trial import TrialConfig
from study.record.entries import Donor, Study, Trial
from study.record.ledger import Ledger
from study.search.searches import ArmState
from tasks.draws import key

_FIRST_SEARCH_SEED = 2**30  # above every confirm seed


class NewTrials:
    def __init__(self, study: Study, arms: dict[str, ArmState], ledger: Ledger) -> None:
        self.study = study
        self.space = study.space
        self.arms = arms
        self.ledger = ledger
        self._confirm_plan = study.confirm_plan
        self._arms_by_share: dict[float, list[ArmState]] = defaultdict(list)
        for name, contender in study.contenders.items():
            self._arms_by_share[contender.share].append(arms[name])

    def any_left(self) -> bool:
        if any(search.wants_proposals for arm in self.arms.values() for search in arm.searches):
            return True
        return any(self._open_seeds(arm, self.space.search.repeats) for arm in self.arms.values())

    def next(self) -> Trial | None:
        """Repeat by repeat, and within one the full budget first, so that every family has a test score early."""
        for search in range(self.space.search.repeats):
            for arms in self._arms_by_share.values():
                trial = self._propose(arms, search) or self._confirm(arms, searches=search + 1)
                if trial:
                    return trial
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

    def _propose(self, arms: list[ArmState], repeat: int) -> Trial | None:
        arms = [arm for arm in arms if arm.searches and arm.searches[repeat].wants_proposals]
        for arm in sorted(arms, key=lambda arm: len(arm.searches[repeat].trials)):
            search = arm.searches[repeat]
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

    def _open_seeds(self, arm: ArmState, searches: int) -> list[int]:
        """The numbers of the confirm trials that the arm lacks, and that its first searches have a finalist for."""
        confirming = arm.confirming
        return [
            number
            for number, search in enumerate(self._confirm_plan)
            if search < searches and number not in confirming and (not arm.searches or arm.searches[search].finalist)
        ]

    def _confirm(self, arms: list[ArmState], searches: int) -> Trial | None:
        for arm in sorted(arms, key=lambda arm: len(arm.confirming)):
            for number in self._open_seeds(arm, searches):
                donors = self._donors(arm, number)
                if donors is not None and arm.searched(self._confirm_plan[number]):
                    return self._create_confirm(arm, number, donors)
        return None

    def _create_confirm(self, arm: ArmState, number: int, donors: list[Donor]) -> Trial:
        search = self._confirm_plan[number] if arm.searches else 0
        finalist = arm.searches[search].finalist if arm.searches else None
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
