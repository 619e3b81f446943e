"""Decides which trial runs next and which one stops. Each decision is in the ledger before it is acted on.

All that it knows comes from the ledger, so a planner that takes over after a kill decides as the first would.
"""

import time
from collections import Counter
from contextlib import suppress
from typing import Any

from search_spaces.spec.files import Files
from search_spaces.spec.region import Point, Region
from search_spaces.spec.trial import TrialConfig
from study.record.entries import Donor, Study, Trial
from study.record.errors import StudyFailed
from study.record.ledger import Ledger
from study.record.provenance import code_version
from study.record.standings import winner
from study.record.storage import Storage
from study.training.interface import Result
from study.tuning.asha import Rungs
from study.tuning.messages import Job, Update
from study.tuning.sampler import Sampler
from tasks.draws import key

_DEATHS_WITHOUT_PROGRESS = 3
_FAILURES_ALIKE = 3
_FIRST_SEARCH_SEED = 2**30  # above every confirm seed


class _Arm:
    def __init__(self, name: str, study: Study, trials: list[Trial], files: Files) -> None:
        space = study.space
        self.name, self.region = name, Region(space.arms[name], files)
        self.sampler = Sampler(name, self.region, space.search, study.objective)
        self.search = [trial for trial in trials if trial.phase == "search"]
        self.confirm = [trial for trial in trials if trial.phase == "confirm"]
        self.winner = winner(self.search, study.objective)
        self.rungs = Rungs(space.asha) if space.asha else None
        for trial in self.search:
            for rung, value in trial.rungs.items():
                if self.rungs and trial.outcome != "diverged":
                    self.rungs.add(rung, study.objective.cost(value))

    @property
    def confirming(self) -> list[Trial]:
        return [trial for trial in self.confirm if not trial.superseded]

    def has_completed(self) -> bool:
        return any(trial.outcome == "completed" for trial in self.confirming)


class Planner:
    def __init__(self, ledger: Ledger, places: list[Storage]) -> None:
        self.ledger, self.places, self.study = ledger, places, ledger.study()
        self.space = self.study.space
        self.trials = {trial.id: trial for trial in ledger.trials()}
        self.live: set[str] = set()
        # What made a trial fail may have been put right since, so each launch gives it one more try.
        self._waiting = [t for t in self.trials.values() if not t.finished or t.outcome == "failed"]
        self._retried = {trial.id for trial in self._waiting if trial.outcome == "failed"}
        for trial in self._waiting:
            trial.outcome = "interrupted"
        ledger.put_trials(*self._waiting)
        by_arm: dict[str, list[Trial]] = {name: [] for name in self.space.arms}
        for trial in self.trials.values():
            by_arm[trial.arm].append(trial)
        files = Files(*places)
        self.arms = {name: _Arm(name, self.study, trials, files) for name, trials in by_arm.items()}
        self._deaths: Counter[str] = Counter()
        self._failures: list[Trial] = []
        self.notices: set[str] = set()
        """What the workers have to tell the user."""
        self.first_step: float | None = None
        """When a trial of this launch was first known to train."""
        for trial in self.trials.values():
            self._tidy(trial)

    def has_work(self) -> bool:
        return any(not trial.superseded for trial in self._waiting) or any(
            self._wants_proposals(arm) or self._wants_seeds(arm) for arm in self.arms.values()
        )

    def next_job(self) -> Job | None:
        """An unfinished trial, else a proposal, else a confirm seed. None if all must wait, or all is done."""
        trial = self._unfinished() or self._propose() or self._confirm()
        if trial is None:
            return None
        trial.outcome, trial.error, trial.ended, trial.code = "running", "", None, code_version()
        self.ledger.put_trials(trial)
        self.live.add(trial.id)
        every = self.space.checkpoints.every_seconds
        return Job(
            trial.id, self.study.assignment(trial), self.places[-1], list(trial.checkpoints), every, trial.donors
        )

    def record(self, trial_id: str, update: Update) -> bool:
        """Takes a worker's update in, and says whether its trial goes on."""
        if update.storage_error:
            raise StudyFailed(
                f"Cannot store checkpoints in {self.places[-1].location}: {update.storage_error}. "
                "If the disk is full, free some space; checkpoints.keep can make a study need less."
            )
        trial, result = self.trials[trial_id], update.result
        self.notices.update(update.notices)
        trial.seconds += update.seconds
        trial.hardware = update.hardware or trial.hardware
        trial.checkpoints = [stored for stored in trial.checkpoints if stored.path not in update.broken]
        if update.checkpoint:
            trial.checkpoints.append(update.checkpoint)
            self._deaths.pop(trial_id, None)
        if result is None:
            trial.outcome, trial.error = "failed", update.error
        else:
            self.first_step = self.first_step or time.time() - update.seconds
            trial.optimizer_flops = update.optimizer_flops
            trial.backend = update.backend
            trial.precision = update.precision
            self._take_result(trial, result)
        if update.paused:
            trial.outcome = "interrupted"
        self._write(trial, result, notable=bool(result and result.metrics) or bool(update.checkpoint))
        return trial.outcome == "running"

    def lost(self, trial_id: str, cause: str) -> None:
        """The trial's worker died. It goes on elsewhere, unless it keeps dying, as one too big for memory does."""
        trial = self.trials[trial_id]
        self._deaths[trial_id] += 1
        if self._deaths[trial_id] < _DEATHS_WITHOUT_PROGRESS:
            trial.outcome = "interrupted"
            self._waiting.append(trial)
        else:
            trial.outcome = "failed"
            trial.error = f"Its worker died {_DEATHS_WITHOUT_PROGRESS} times, perhaps for lack of memory.\n{cause}"
        self._write(trial)

    def interrupt_live(self) -> None:
        for trial_id in sorted(self.live):
            self.trials[trial_id].outcome = "interrupted"
            self._write(self.trials[trial_id])

    def _take_result(self, trial: Trial, result: Result) -> None:
        trial.steps, trial.flops, trial.progress = result.step, float(result.flops), result.progress
        trial.objective = result.metrics.get(self.space.objective.metric, trial.objective)
        trial.scores, trial.outcome = result.scores, result.outcome or "running"
        rungs, cost = self.arms[trial.arm].rungs, self.study.objective.cost
        if rungs is None or trial.phase != "search":
            return
        if trial.outcome == "diverged":
            for rung, value in trial.rungs.items():
                rungs.withdraw(rung, cost(value))
        for rung in result.rungs:
            if rung not in trial.rungs and trial.outcome != "pruned" and not trial.spared:
                trial.rungs[rung] = result.metrics[self.space.objective.metric]
                if not rungs.add(rung, cost(trial.rungs[rung])) and trial.outcome == "running":
                    trial.spared = key(self.space.search.seed, "spare", trial.id) < rungs.settings.spare * 2**63
                    trial.outcome = "running" if trial.spared else "pruned"

    def _write(self, trial: Trial, result: Result | None = None, notable: bool = True) -> None:
        arm, affected = self.arms[trial.arm], []
        if trial.outcome != "running":
            trial.ended, notable = time.time(), True
            self.live.discard(trial.id)
        if winner(filter(None, [arm.winner, trial]), self.study.objective) is trial:
            affected = [*self._supersede(arm), *filter(None, [arm.winner])]
            arm.winner = trial
        self.ledger.put_trials(trial, *affected, result=result, notable=notable)
        for changed in (trial, *affected):
            self._tidy(changed)
        if trial.outcome == "failed" and trial.id not in self._retried:  # those come first, and say nothing of the rest
            self._stop_if_all_fail(trial)

    def _supersede(self, arm: _Arm) -> list[Trial]:
        """Sets the arm's confirm trials aside, and those of each arm that has borrowed from them."""
        affected = arm.confirming
        for trial in affected:
            trial.superseded = True
        for borrower in self.arms.values() if affected else ():
            if any(source.arm == arm.name for source in borrower.region.arm.donors()):
                affected = affected + self._supersede(borrower)
        return affected

    def _tidy(self, trial: Trial) -> None:
        """Deletes the checkpoints that `checkpoints.keep` does not ask for."""
        keep, wanted = self.space.checkpoints.keep, 1
        if not trial.finished or trial.outcome == "failed":
            wanted = 2  # one to continue from, and one in case that is broken
        elif keep == "winners" and trial is not self.arms[trial.arm].winner:
            wanted = int(trial.phase == "confirm" and not trial.superseded)
        dropped = [stored for stored in trial.checkpoints[: -wanted or None] if not stored.borrowed_at]
        if keep == "all" or not dropped:
            return
        trial.checkpoints = [stored for stored in trial.checkpoints if stored not in dropped]
        self.ledger.put_trials(trial)
        for place in self.places:
            for stored in dropped:
                with suppress(OSError):
                    place.delete(stored.path)

    def _stop_if_all_fail(self, trial: Trial) -> None:
        self._failures.append(trial)
        causes = {failed.error.partition(":")[0].partition("\n")[0] for failed in self._failures}
        arms = {failed.arm for failed in self._failures}
        enough = len(self._failures) >= _FAILURES_ALIKE and len(arms) >= min(len(self.arms), 10)
        if enough and len(causes) == 1 and not self.first_step and len(self._failures) >= len(self.live):
            raise StudyFailed(f"All {len(self._failures)} trials so far failed alike. {trial.id}: {trial.error}")

    def _unfinished(self) -> Trial | None:
        for trial in self._waiting:
            if trial.phase == "search" or (not trial.superseded and self._searched(self.arms[trial.arm])):
                self._waiting.remove(trial)
                return trial
        return None

    def _wants_proposals(self, arm: _Arm) -> bool:
        unfilled = len(arm.search) < self.space.search.trials_per_arm
        return bool(arm.region.ranges) and unfilled and arm.name not in self.study.exhausted

    def _wants_seeds(self, arm: _Arm) -> bool:
        return len(arm.confirming) < self.space.confirm.seeds and bool(arm.winner or not arm.region.ranges)

    def _searched(self, arm: _Arm) -> bool:
        return not self._wants_proposals(arm) and all(trial.finished for trial in arm.search)

    def _donors(self, arm: _Arm, number: int) -> list[Donor] | None:
        """What the arm borrows from its donors' confirm trials of this number. None while one is not done."""
        donors = []
        for source in arm.region.arm.donors():
            donor = self.arms[source.arm or ""]
            trial = next(iter(donor.confirming[number:]), None)
            if trial is None or not trial.scores or not self._searched(donor):
                return None
            stored = next(stored for stored in reversed(trial.checkpoints) if source.at in stored.borrowed_at)
            donors.append(Donor(arm=donor.name, at=source.at, trial=trial.id, checkpoint=stored))
        return donors

    def _propose(self) -> Trial | None:
        for arm in sorted(filter(self._wants_proposals, self.arms.values()), key=lambda arm: len(arm.search)):
            if (donors := self._donors(arm, 0)) is None:
                continue
            if proposal := arm.sampler.propose(arm.search):
                number = len(arm.search)
                seed = _FIRST_SEARCH_SEED + key(self.space.search.seed, arm.name, number) % _FIRST_SEARCH_SEED
                identity = {
                    "id": f"{arm.name}-s{number:03d}",
                    "phase": "search",
                    "number": number,
                    "seed": seed,
                    "donors": donors,
                }
                arm.search.append(
                    self._create(arm, proposal.point, proposal.config, origin=proposal.origin, **identity)
                )
                return arm.search[-1]
            self.study.exhausted.append(arm.name)
            self.ledger.put_study(self.study)
        return None

    def _confirm(self) -> Trial | None:
        for arm in sorted(self.arms.values(), key=lambda arm: len(arm.confirming)):
            number, point = len(arm.confirming), arm.winner.point if arm.winner else {}
            if self._wants_seeds(arm) and self._searched(arm) and (donors := self._donors(arm, number)) is not None:
                trial = self._create(
                    arm,
                    point,
                    arm.region.config(point),
                    id=f"{arm.name}-c{len(arm.confirm)}",
                    phase="confirm",
                    number=number,
                    donors=donors,
                    seed=1000 * self.space.search.seed + number,
                    origin="winner" if arm.winner else "fixed",
                    late=number >= (self.study.seeds_at_first_look or self.space.confirm.seeds),
                )
                arm.confirm.append(trial)
                return trial
        return None

    def _create(self, arm: _Arm, point: Point, config: TrialConfig, **identity: Any) -> Trial:
        trial = Trial(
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
        self.trials[trial.id] = trial
        return trial
