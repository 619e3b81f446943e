"""Decides which trial runs next and which one stops. Each decision is in the ledger before it is acted on.

All that it knows comes from the ledger, so a planner that takes over after a kill decides as the first would.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from search_spaces.spec.metrics import VALIDATION_LOSS
from search_spaces.spec.plugins import used_in
from search_spaces.spec.schema import Checkpoints
from study.record.entries import Aim, Hardware, StoredCheckpoint, Study, Trial
from study.record.errors import StudyFailed
from study.record.ledger import Ledger
from study.record.provenance import code_version
from study.record.schedule import Schedule, repeats_for
from study.record.standings import standings, winner
from study.record.storage import Storage
from study.record.validity import review
from study.search.messages import Job, Update
from study.search.new_trials import NewTrials
from study.search.searches import ArmState, SearchState
from study.training.interface import Result
from tasks.draws import key
from tasks.reading.files import Files

_DEATHS_WITHOUT_PROGRESS = 3
_FAILURES_ALIKE = 3
_ARMS_THAT_MUST_FAIL = 10


NextRepeat = Callable[[Study, Collection[Trial], bool], tuple[Aim, str] | None]
"""Gives the aim and the family of one more repeat, if one is needed. Its last argument says if a trial is running."""


class Planner:
    def __init__(self, ledger: Ledger, places: list[Storage], next_repeat: NextRepeat) -> None:
        self._next_repeat = next_repeat
        self.ledger = ledger
        self.places = places
        self.study = ledger.study()
        self.space = self.study.space
        self.trials = {trial.id: trial for trial in ledger.trials()}
        contenders = self.study.contenders
        current = [trial for trial in self.trials.values() if trial.arm in contenders and trial.redone_in is None]
        self.live: set[str] = set()
        """The ids of the trials that are on a worker."""
        self.notices: set[str] = set()
        """What the workers have to tell the user."""
        self.first_step: float | None = None
        """When a trial of this launch was first known to train."""
        self._eager_families: set[str] = set()  # capturing a CUDA graph has failed for these
        self._deaths: Counter[str] = Counter()
        self._failures: list[Trial] = []

        # What made a trial fail may have been put right since, so each launch gives it one more try.
        self._waiting = [trial for trial in current if not trial.kept]
        self._retried = {trial.id for trial in self._waiting if trial.outcome == "failed"}
        for trial in self._waiting:
            trial.outcome = "interrupted"
        # Any trial that is still marked as running was killed, and has been set aside since.
        killed = [trial for trial in self.trials.values() if trial.outcome == "running"]
        for trial in killed:
            trial.outcome = "interrupted"
        ledger.put_trials(*self._waiting, *killed)
        self._to_score = [trial for trial in current if trial.unscored]

        by_arm = defaultdict(list)
        for trial in self.trials.values():
            by_arm[trial.arm].append(trial)
        files = Files(*places)
        self.plugins = used_in(self.space)
        self.arms = {name: ArmState(self.study, name, files, by_arm[name]) for name in contenders}
        self._new_trials = NewTrials(self.study, self.arms, ledger)
        self._cached_schedule: Schedule | None = None
        for trial in current:
            if dropped := self._drop_unwanted_checkpoints(trial):
                ledger.put_trials(trial)
                self._delete(dropped)

    def has_work(self) -> bool:
        unfinished = any(not trial.superseded for trial in self._waiting + self._to_score)
        return (
            unfinished
            or self._new_trials.any_left(self._schedule())
            or bool(self._next_repeat(self.study, self.trials.values(), False))
        )

    def arms_without_a_result(self) -> list[str]:
        return [name for name, arm in self.arms.items() if self._schedule().seeds[name] and not arm.has_completed()]

    def trials_left(self) -> int:
        """An upper bound on the number of trials that can still run at the same time."""
        planned = sum(row.planned - row.done for row in standings(self.study, self.trials.values()))
        if self.space.confirm.settles:
            planned += len(self.space.arms) * self.space.most_repeats
        return math.ceil(planned) + len(self._waiting) + len(self._to_score)

    def stored_files(self) -> Files:
        """The study's files as a worker reads them. The launch's own `Files` cannot be sent to another process."""
        return Files(self.places[-1], trusted=self.plugins)

    def fix_precision(self, suitable: str) -> str:
        """Returns what `train.precision: auto` stands for in the study. The first workers' `suitable` one fixes it."""
        if self.study.precision == "auto":
            self.study.precision = suitable
            self.ledger.put_study(self.study)
        if self.study.precision == "bfloat16" and suitable != "bfloat16":
            self.notices.add("The study began in bfloat16 and keeps to that, which is slow on some of these workers.")
        return self.study.precision

    def next_job(self) -> Job | None:
        """The next job for a free worker, or None if all work must wait or is done."""
        trial = self._take_unfinished() or self._new_trial()
        if trial is None and (job := self._scoring_job()):
            return job
        while trial is None:
            if not self._add_a_repeat():
                return None
            trial = self._new_trial()
        self.trials[trial.id] = trial
        trial.outcome = "running"
        trial.error = ""
        trial.ended = None
        trial.code = code_version()
        self.ledger.put_trials(trial)
        return self._job(trial)

    def _add_a_repeat(self) -> bool:
        """Adds a repeat to the study if one is needed, and returns whether it did."""
        needed = self._next_repeat(self.study, self.trials.values(), bool(self.live))
        if needed:
            aim, family = needed
            self.study.repeats.setdefault(aim, {})[family] = repeats_for(self.study, aim, family) + 1
            self.ledger.put_study(self.study)
            self._cached_schedule = None
        return bool(needed)

    def _schedule(self) -> Schedule:
        if self._cached_schedule is None:
            self._cached_schedule = Schedule(self.study, self.trials.values())
        return self._cached_schedule

    def _new_trial(self) -> Trial | None:
        return self._new_trials.next(self._schedule())

    def _scoring_job(self) -> Job | None:
        """A job that scores a finished trial on slices that it lacks, if there is such a trial."""
        trial = next((each for each in self._to_score if not each.superseded and each.id not in self.live), None)
        return self._job(trial) if trial else None

    def _job(self, trial: Trial) -> Job:
        self.live.add(trial.id)
        assignment = self.study.assignment(trial)
        if self.study.family(trial.arm) in self._eager_families:
            assignment = replace(assignment, backend="torch")
        return Job(
            trial.id,
            assignment,
            self.places[-1],
            list(trial.checkpoints),
            self.space.checkpoints.every_seconds,
            trial.donors,
            trial.unscored,
            self.plugins,
        )

    def record(self, trial_id: str, update: Update) -> bool:
        """Records a worker's update, and returns whether its trial goes on."""
        if update.storage_error:
            raise StudyFailed(
                f"Cannot store checkpoints in {self.places[-1].location}: {update.storage_error}. "
                "If the disk is full, free some space; checkpoints.keep can make a study need less."
            )
        trial = self.trials[trial_id]
        result = update.result
        self.notices.update(update.notices)
        if trial.unscored:
            self._take_scores(trial, update)
            return False
        trial.seconds += update.seconds
        trial.hardware = update.hardware or trial.hardware
        trial.checkpoints = [stored for stored in trial.checkpoints if stored.path not in update.broken]
        if update.checkpoint:
            trial.checkpoints.append(update.checkpoint)
            self._deaths.pop(trial_id, None)
        if result is None:
            trial.outcome = "failed"
            trial.error = update.error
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

    def lost(self, trial_id: str, cause: str, hardware: Hardware | None = None) -> None:
        """Handles a trial whose worker died, hung or met a CUDA error. It goes on elsewhere, unless that recurs."""
        trial = self.trials[trial_id]
        if trial.unscored:
            self._take_scores(trial, Update(error=f"Its worker was lost. {cause}"))
            return
        trial.hardware = hardware or trial.hardware
        self._deaths[trial_id] += 1
        if self._deaths[trial_id] < _DEATHS_WITHOUT_PROGRESS:
            self.put_back(trial_id)
        else:
            trial.outcome = "failed"
            trial.error = f"Its worker was lost {_DEATHS_WITHOUT_PROGRESS} times. {cause}"
            self._write(trial)

    def go_on_without_graphs(self, trial_id: str, update: Update) -> None:
        """Requeues a trial whose CUDA graph could not be captured. Its family takes eager steps from here on."""
        self.notices.update(update.notices)
        self._eager_families.add(self.study.family(self.trials[trial_id].arm))
        self.put_back(trial_id)

    def acquit(self, bad: Hardware) -> None:
        """Requeues the trials that failed on a faulty GPU, since the fault was not theirs."""
        self._deaths.clear()
        for trial in self.trials.values():
            was_there = trial.hardware and (trial.hardware.node, trial.hardware.gpus) == (bad.node, bad.gpus)
            if was_there and trial.outcome == "failed":
                self._failures = [failed for failed in self._failures if failed is not trial]
                self.put_back(trial.id)
        self._cached_schedule = None

    def put_back(self, trial_id: str) -> None:
        """Requeues a trial, to go on with another worker."""
        trial = self.trials[trial_id]
        self.live.discard(trial_id)
        if not trial.unscored:
            trial.outcome = "interrupted"
            self._waiting.append(trial)
            self._write(trial)

    def interrupt_live(self) -> None:
        for trial in (self.trials[trial_id] for trial_id in sorted(self.live)):
            if not trial.finished:  # a finished one was only being scored
                trial.outcome = "interrupted"
                self._write(trial)

    def _take_scores(self, trial: Trial, update: Update) -> None:
        """Records a finished trial's scores on newer test slices. After a failure, the next launch tries again."""
        self.live.discard(trial.id)
        self._to_score.remove(trial)
        if update.result is None:
            self.notices.add(f"{trial.id} could not be scored on the new slices. {update.error.splitlines()[0]}")
            return
        scores = update.result.scores
        evaluations = self.ledger.evaluations(trial.id)
        if evaluations and scores.keys() & evaluations[-1].metrics.keys():
            trial.replaced_at = time.time()
        trial.scores = trial.scores | scores
        trial.unscored = []
        trial.scored_again = True
        self.ledger.put_added_scores(trial, {name: score.value for name, score in scores.items()})
        self._cached_schedule = None

    def _search_of(self, trial: Trial) -> SearchState:
        return self.arms[trial.arm].search(trial.search)

    def _take_result(self, trial: Trial, result: Result) -> None:
        trial.steps = result.step
        trial.flops = float(result.flops)
        trial.progress = result.progress
        if VALIDATION_LOSS in result.metrics:
            trial.validation_loss = result.metrics[VALIDATION_LOSS]
            trial.objective = result.metrics.get(self.space.objective.metric)
        trial.scores = result.scores
        trial.scored_on = self.space.eval.test if result.scores else []
        trial.hardest = result.hardest or trial.hardest
        trial.outcome = result.outcome or "running"
        if trial.phase == "search" and not trial.superseded:
            self._judge_at_rungs(trial, result)

    def _judge_at_rungs(self, trial: Trial, result: Result) -> None:
        """Applies ASHA at each rung that the trial has just reached, which may prune it."""
        rungs = self._search_of(trial).rungs
        if rungs is None:
            return
        objective = self.study.objective
        if trial.outcome == "diverged":
            for rung, value in trial.rungs.items():
                rungs.withdraw(rung, objective.cost(value))
        for rung in result.rungs:
            if rung in trial.rungs or trial.outcome == "pruned" or trial.spared or objective.name not in result.metrics:
                continue
            trial.rungs[rung] = result.metrics[objective.name]
            goes_on = rungs.add(rung, objective.cost(trial.rungs[rung]))
            if not goes_on and trial.outcome == "running":
                draw = key(self.space.search.seed, "spare", trial.id)  # uniform below 2**63
                trial.spared = draw < rungs.settings.spare * 2**63
                trial.outcome = "running" if trial.spared else "pruned"

    def _write(self, trial: Trial, result: Result | None = None, notable: bool = True) -> None:
        """Writes a trial to the ledger, with all that follows from its end. A `notable` change goes to MLflow."""
        if trial.outcome != "running":
            trial.ended = time.time()
            notable = True
            self.live.discard(trial.id)
        may_change_the_winner = trial.phase == "search" and trial.finished and not trial.superseded
        affected = self._update_winner(trial) if may_change_the_winner else []
        dropped = [stored for changed in (trial, *affected) for stored in self._drop_unwanted_checkpoints(changed)]
        self.ledger.put_trials(trial, *affected, result=result, notable=notable or bool(dropped))
        self._delete(dropped)
        if trial.scores and self.space.confirm.span:
            self._cached_schedule = None
        # Retried trials come first, and their failing again says nothing of the rest.
        if trial.outcome == "failed" and trial.id not in self._retried:
            self._stop_if_all_fail(trial)

    def _update_winner(self, trial: Trial) -> list[Trial]:
        """Finds the search's winner after this trial's end, and returns the trials that gain or lose their place."""
        search = self._search_of(trial)
        former = search.winner
        search.winner = winner(search.trials, self.study.objective) if trial.outcome == "completed" else former
        affected = [former] if former and former is not search.winner else []
        confirm = self.arms[trial.arm].confirm
        if any(each.superseded or each.search == trial.search for each in confirm):
            affected += self._review(trial.arm)
        return affected

    def _review(self, arm: str) -> list[Trial]:
        """Decides anew which trials count, in this arm and its borrowers. Returns those for which that changed."""
        exhausted = list(self.study.exhausted)
        changed = review(self.study, self.trials.values(), since=arm)
        for borrower in {trial.arm for trial in changed if trial.phase == "search"}:
            self.arms[borrower].rebuild_searches(self.trials.values())
        if exhausted != self.study.exhausted:
            self.ledger.put_study(self.study)
        if changed:
            self._cached_schedule = None
        return changed

    def _drop_unwanted_checkpoints(self, trial: Trial) -> list[StoredCheckpoint]:
        """Takes them off the trial's list, and returns them. Their files may go once the ledger has the trial."""
        if trial.arm not in self.arms:
            return []
        counts = not trial.superseded and (trial.phase == "confirm" or trial is self._search_of(trial).winner)
        dropped = _unwanted_checkpoints(trial, self.space.checkpoints, counts)
        trial.checkpoints = [stored for stored in trial.checkpoints if stored not in dropped]
        return dropped

    def _delete(self, checkpoints: list[StoredCheckpoint]) -> None:
        for place in self.places:
            for stored in checkpoints:
                with suppress(OSError):
                    place.delete(stored.path)

    def _stop_if_all_fail(self, trial: Trial) -> None:
        """Ends the launch if several trials have failed with the same type of error, and none has taken a step."""
        self._failures.append(trial)
        error_types = {failed.cause.partition(":")[0] for failed in self._failures}
        failed_arms = {failed.arm for failed in self._failures}
        enough_trials = len(self._failures) >= max(_FAILURES_ALIKE, len(self.live))
        enough_arms = len(failed_arms) >= min(len(self.arms), _ARMS_THAT_MUST_FAIL)
        if enough_trials and enough_arms and len(error_types) == 1 and not self.first_step:
            raise StudyFailed(f"All {len(self._failures)} trials so far failed alike. {trial.id}: {trial.error}")

    def _take_unfinished(self) -> Trial | None:
        """Takes from the queue the first interrupted or failed trial that can go on, if there is one."""
        for trial in self._waiting:
            if not trial.superseded and (trial.phase == "search" or self.arms[trial.arm].searched(trial.search)):
                self._waiting.remove(trial)
                return trial
        return None


_TO_CONTINUE_FROM = 2  # the latest, and one in case that is broken


def _unwanted_checkpoints(trial: Trial, settings: Checkpoints, is_a_winner: bool) -> list[StoredCheckpoint]:
    """The trial's checkpoints that can be deleted.

    `is_a_winner` says that the trial is its search's best, or a confirm trial that counts.
    """
    if not trial.kept:
        latest_kept = _TO_CONTINUE_FROM
    elif settings.keep == "winners" and not is_a_winner:
        latest_kept = 0
    else:
        latest_kept = 1
    older = trial.checkpoints[: max(0, len(trial.checkpoints) - latest_kept)]
    return [stored for stored in older if not stored.borrowed_at and (stored.for_recovery or settings.keep != "all")]
