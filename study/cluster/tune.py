"""Ray Tune, driven by the planner. One Tuner runs search and confirm trials alike, so its workers are reused.

Tune's own record is written to a scratch folder and thrown away. Restoring from it would lose ASHA's rungs.
"""

import gc
import logging
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from study.cluster.placement import Cluster, Placement
from study.cluster.stop import Stop
from study.cluster.watch import Watchdog
from study.cluster.worker import Handshake, Worker
from study.record.entries import Hardware
from study.record.errors import redact
from study.search.messages import Job, Update
from study.search.planner import Planner

_WIND_DOWN_SECONDS = 20
_SWITCH_SECONDS = 0.0002
_DIED = "It died, perhaps for lack of memory."
# Tune's loop visits every trial that it has ever had, so a long study gets a fresh Tuner now and then.
_TRIALS_PER_WORKER_AND_TUNER = 200
_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # the searcher sets the limit
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _Abandon(Exception):
    """Raised to leave Tune's loop without waiting for its trials."""


class _Driver:
    """The logic and the state behind Tune's three hooks: its searcher, its scheduler and its callback.

    Tune has its own ids for trials. Each is called `tune_id` here, and stands for one attempt at one of our trials.
    """

    def __init__(
        self, planner: Planner, cluster: Cluster, stop: Stop, watchdog: Watchdog, on_tick: Callable[[int], None]
    ) -> None:
        self.watchdog = watchdog
        self.planner = planner
        self.cluster = cluster
        self.stop = stop
        self.on_tick = on_tick
        self.jobs: dict[str, str] = {}  # our trial's id by Tune's
        self.placements: dict[str, Placement] = {}  # what each trial has asked for, by Tune's id
        # Ray cannot be told to avoid one GPU. So a worker on a bad GPU is parked: it stays idle, and holds its share.
        self.parked: dict[str, Hardware] = {}  # by Tune's id
        self.controller: Any = None
        self.issued = 0  # the number of jobs given to this Tuner
        self.issues_more = True  # false once Tune has been told that no more jobs will come
        self.done = False  # whether the planner has no work left
        self.concurrency = cluster.concurrency()
        self._last_tick = 0.0
        self._kill_reasons: dict[str, str] = {}  # why a worker was killed, by Tune's id of its trial
        self._must_wait = False  # nothing can start until some trial ends

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ())  # Tune pickles its hooks, for a restore that we never make

    def suggest(self, tune_id: str) -> dict[str, Job] | str | None:
        """Tune's next config. None tells Tune to ask again later, and FINISHED that no more will come."""
        if self.stop.requested or self.issued >= _TRIALS_PER_WORKER_AND_TUNER * self.concurrency:
            self.issues_more = False
            return str(Searcher.FINISHED)
        if len(self.jobs) >= self.concurrency or self._must_wait:
            return None
        if job := self.planner.next_job():
            self.jobs[tune_id] = job.trial
            self.issued += 1
            return {"job": job}
        self._must_wait = True
        self.done = not self.jobs
        self.issues_more = not self.done
        return str(Searcher.FINISHED) if self.done else None

    def on_handshake(self, tune_id: str, handshake: Handshake) -> bool:
        """Handles a fresh worker's handshake, and returns whether Tune should keep its trial running.

        The worker is admitted, left to wait for its node's check, parked on a bad GPU, or let go.
        """
        hardware = handshake.hardware
        cluster = self.cluster
        if tune_id in self.jobs:
            self.watchdog.heard_from(self.jobs[tune_id])
            if handshake.fault and cluster.has_checked(hardware):
                cluster.note_fault(hardware, handshake.fault, self.placements[tune_id].gpus)
            if cluster.has_a_bad_gpu(hardware):
                self.planner.put_back(self._release(tune_id))
                self.planner.acquit(hardware)
                self.parked[tune_id] = hardware
                self.concurrency = cluster.concurrency(self.parked.values())
        is_unwanted = self.stop.requested or cluster.is_excluded(hardware)
        if tune_id in self.parked:
            if is_unwanted or not (self.issues_more or self.jobs):
                del self.parked[tune_id]
            return tune_id in self.parked
        if is_unwanted or (handshake.fault and cluster.has_checked(hardware)):
            self.planner.put_back(self._release(tune_id))
            return False
        if cluster.has_checked(hardware):
            handshake.worker.admit.remote(self.planner.fix_precision(cluster.precision()))
        return True

    def on_update(self, tune_id: str, update: Update) -> bool:
        """Passes a worker's update to the planner, and returns whether Tune should keep its trial running.

        A worker whose CUDA state may be corrupt is killed. Its trial is left running, for Tune to find the worker dead.
        """
        worker = update.worker
        trial_id = self.jobs[tune_id]
        self.watchdog.heard_from(trial_id)
        if update.capture_failed:
            self.planner.go_on_without_graphs(self._release(tune_id), update)
            ray.kill(worker)
            return True
        if update.is_cuda_error:  # the next process on that GPU shows whether the GPU is to blame
            self.planner.lost(self._release(tune_id), update.error, update.hardware)
            ray.kill(worker)
            return True
        if self.watchdog.waits_for_storage(trial_id, update.storage_error) and not update.disk_is_full:
            return True
        if not self.planner.record(trial_id, update):
            self._release(tune_id)
            update.result = None  # Tune keeps each trial's last result
            return False
        if self.stop.requested:
            worker.wind_down.remote()
        return True

    def on_worker_lost(self, trial: Any) -> None:
        """Tells the planner that the worker of one of Tune's trials has died or was killed."""
        self.parked.pop(trial.trial_id, None)
        if trial.trial_id in self.jobs and not self.stop.requested:
            trial_id = self._release(trial.trial_id)
            error = redact(str(trial.get_error() or ""))
            cause = self._kill_reasons.pop(trial.trial_id, "") or f"{_DIED}\n{error[-2000:]}"
            self.planner.lost(trial_id, cause)

    def tick(self, trials: list[Any]) -> None:
        """Runs at each step of Tune's loop: ends it after a stop, and once a second checks workers and nodes."""
        if not self._last_tick:
            self.stop.listen()  # Tune has just taken SIGUSR1 for itself
        wound_down = self.stop.requested and not any(trial.status == "RUNNING" for trial in trials)
        if wound_down or self.stop.overdue(_WIND_DOWN_SECONDS):
            raise _Abandon
        if time.monotonic() - self._last_tick > 1:
            self._replace_hung_workers(trials)
            self.cluster.update()
            self._withdraw_outdated(trials)
            self.concurrency = self.cluster.concurrency(self.parked.values())
            self._last_tick = time.monotonic()
            self.on_tick(min(self.concurrency, self.cluster.capacity(self.parked.values())))

    def put_back_unfinished(self) -> None:
        for tune_id in list(self.jobs):
            self.planner.put_back(self._release(tune_id))

    def _withdraw_outdated(self, trials: list[Any]) -> None:
        """Withdraws the waiting trials that asked for an outdated placement, so that they ask again."""
        for trial in trials:
            is_waiting = trial.status == "PENDING" and trial.trial_id in self.jobs
            if is_waiting and self.placements[trial.trial_id] != self.cluster.placement:
                self.planner.put_back(self._release(trial.trial_id))
                self.controller.stop_trial(trial)

    def _replace_hung_workers(self, trials: list[Any]) -> None:
        live = (trial for trial in trials if trial.trial_id in self.jobs and trial.temporary_state.ray_actor)
        by_id = {self.jobs[trial.trial_id]: trial for trial in live}
        for trial_id, seconds in self.watchdog.hung(list(by_id)).items():
            cause = f"It was silent for {seconds:.0f} s. If a step or a scoring takes that long, raise --patience."
            self._kill_reasons[by_id[trial_id].trial_id] = cause
            self.planner.notices.add(f"The worker of {trial_id} was given up. {cause}")
            ray.kill(by_id[trial_id].temporary_state.ray_actor)

    def _release(self, tune_id: str) -> str:
        """Ends the bookkeeping for one of Tune's trials, and returns the id of our trial that it ran."""
        self.watchdog.forget(self.jobs[tune_id])
        self.watchdog.forget_storage_error(self.jobs[tune_id])
        self._must_wait = False
        return self.jobs.pop(tune_id)


class _PlannerSearcher(Searcher):
    """Gives Tune the planner's jobs as its configs."""

    def __init__(self, driver: _Driver) -> None:
        super().__init__()
        self.driver = driver

    def suggest(self, trial_id: str) -> dict[str, Job] | str | None:
        return self.driver.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Does nothing, as the scheduler has told the planner already."""

    def save(self, checkpoint_path: str) -> None:
        """Does nothing, as the ledger is the searcher's state."""


class _PlannerScheduler(FIFOScheduler):
    """Passes the workers' messages to the driver, and stops the trials that the planner stops."""

    def __init__(self, driver: _Driver) -> None:
        super().__init__()
        self.driver = driver

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.driver.controller = tune_controller
        self.driver.placements[trial.trial_id] = self.driver.cluster.placement
        trial.update_resources(self.driver.cluster.placement.resources())

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Chooses no trial, so that each waiting trial keeps the worker that is starting for it.

        Tune would give each free worker to the oldest waiting trial, and drop the one that is starting. Where trials
        are shorter than a worker's start, no new worker would ever arrive.
        """

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        message = result["message"]
        decide = self.driver.on_handshake if isinstance(message, Handshake) else self.driver.on_update
        goes_on = decide(trial.trial_id, message)
        message.worker = None  # Tune keeps each trial's last result
        return str(self.CONTINUE if goes_on else self.STOP)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self.driver.on_worker_lost(trial)


class _TickCallback(tune.Callback):
    def __init__(self, driver: _Driver) -> None:
        self.driver = driver

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.driver.tick(trials)


def run_trials(
    planner: Planner, cluster: Cluster, stop: Stop, watchdog: Watchdog, on_tick: Callable[[int], None]
) -> bool:
    """Runs until the planner has nothing left, and says whether it got there.

    `on_tick` is called about once a second with the number of workers.
    """
    os.environ.update(_ENVIRONMENT)
    for name in ("ray", "ray.tune", "ray.train", "ray.air"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    gc.freeze()  # otherwise each full garbage collection walks through all that torch and Ray have imported
    # A worker waits for each answer of this thread, which waits this long for the MLflow thread after each system call.
    sys.setswitchinterval(_SWITCH_SECONDS)
    while not stop.requested:
        driver = _Driver(planner, cluster, stop, watchdog, on_tick)
        try:
            _run_tuner(driver)
        except _Abandon:
            break
        except tune.TuneError as error:  # it wraps whatever a hook raised
            raise error.__context__ or error from None
        if driver.done:
            return True
        # Tune ends by itself only on SIGUSR1, which it handles for a moment at its start, until the first tick.
        if driver.issues_more:
            stop.note(signal.SIGUSR1)
        driver.put_back_unfinished()
    return False


def _run_tuner(driver: _Driver) -> None:
    """Runs one Tuner until the driver gives it no more jobs and its trials have ended."""
    with tempfile.TemporaryDirectory(prefix="study-tune-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tune.Tuner(
            tune.with_resources(Worker, driver.cluster.placement.resources()),
            tune_config=tune.TuneConfig(
                search_alg=_PlannerSearcher(driver),
                scheduler=_PlannerScheduler(driver),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=os.path.basename(scratch),  # noqa: PTH119
                storage_path=scratch,
                verbose=0,
                callbacks=[_TickCallback(driver)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
