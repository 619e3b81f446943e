"""Ray Tune, driven by the planner: one Tuner for the search and the confirm phase, so no worker is let go.

Tune's own record is written to a scratch folder and thrown away. Restoring from it would lose ASHA's rungs.
"""

import gc
import logging
import os
import signal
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
from study.cluster.watch import Watch
from study.cluster.worker import Greeting, Worker
from study.record.entries import Hardware
from study.record.errors import redact
from study.search.messages import Job, Update
from study.search.planner import Planner

_WIND_DOWN_SECONDS = 20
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
    """Leaves Tune's loop without waiting for its trials."""


class _Driver:
    """The state behind Tune's three hooks."""

    def __init__(
        self, planner: Planner, cluster: Cluster, stop: Stop, watch: Watch, on_tick: Callable[[int], None]
    ) -> None:
        self.watch = watch
        self.planner = planner
        self.cluster = cluster
        self.stop = stop
        self.on_tick = on_tick
        self.jobs: dict[str, str] = {}  # our trial's id by Tune's
        self.placements: dict[str, Placement] = {}  # by Tune's id, as are the next
        # Ray cannot be told to avoid one card. So a worker on a bad one stays there, idle, and holds its share.
        self.parked: dict[str, Hardware] = {}
        self.controller: Any = None
        self.issued = 0
        self.issues_more = True
        self.done = False
        self.concurrency = cluster.concurrency()
        self._ticked = 0.0
        self._given_up: dict[str, str] = {}  # why a worker was killed, by Tune's id of its trial
        self._must_wait = False  # nothing can start until some trial ends

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ())  # Tune pickles its hooks, for a restore that we never make

    def suggest(self, tune_id: str) -> dict[str, Job] | str | None:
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

    def stays(self, tune_id: str, greeting: Greeting) -> bool:
        """Admits a fresh worker, lets it wait for its node's check, parks it, or lets it go."""
        hardware = greeting.hardware
        cluster = self.cluster
        if tune_id in self.jobs:
            self.watch.heard(self.jobs[tune_id])
            if greeting.fault and cluster.has_checked(hardware):
                cluster.note_fault(hardware, greeting.fault, self.placements[tune_id].gpus)
            if cluster.has_a_bad_card(hardware):
                self.planner.put_back(self._release(tune_id))
                self.planner.acquit(hardware)
                self.parked[tune_id] = hardware
                self.concurrency = cluster.concurrency(self.parked.values())
        is_unwanted = self.stop.requested or cluster.is_left_out(hardware)
        if tune_id in self.parked:
            if is_unwanted or not (self.issues_more or self.jobs):
                del self.parked[tune_id]
            return tune_id in self.parked
        if is_unwanted or (greeting.fault and cluster.has_checked(hardware)):
            self.planner.put_back(self._release(tune_id))
            return False
        if cluster.has_checked(hardware):
            greeting.worker.admit.remote(self.planner.fix_precision(cluster.precision()))
        return True

    def goes_on(self, tune_id: str, update: Update) -> bool:
        worker = update.worker
        trial_id = self.jobs[tune_id]
        self.watch.heard(trial_id)
        if update.capture_failed:
            self.planner.go_on_without_graphs(self._release(tune_id), update)
            ray.kill(worker)
            return True
        if update.error_is_cudas:  # the next process on that card shows whether the card is to blame
            self.planner.lost(self._release(tune_id), update.error, update.hardware)
            ray.kill(worker)
            return True
        if self.watch.waits_for_storage(trial_id, update.storage_error) and not update.disk_is_full:
            return True
        if not self.planner.record(trial_id, update):
            self._release(tune_id)
            update.result = None  # Tune keeps each trial's last result
            return False
        if self.stop.requested:
            worker.wind_down.remote()
        return True

    def lost(self, trial: Any) -> None:
        self.parked.pop(trial.trial_id, None)
        if trial.trial_id in self.jobs and not self.stop.requested:
            trial_id = self._release(trial.trial_id)
            error = redact(str(trial.get_error() or ""))
            self.planner.lost(trial_id, self._given_up.pop(trial.trial_id, "") or f"{_DIED}\n{error[-2000:]}")

    def tick(self, trials: list[Any]) -> None:
        if not self._ticked:
            self.stop.listen()  # Tune has just taken SIGUSR1 for itself
        wound_down = self.stop.requested and not any(trial.status == "RUNNING" for trial in trials)
        if wound_down or self.stop.overdue(_WIND_DOWN_SECONDS):
            raise _Abandon
        if time.monotonic() - self._ticked > 1:
            self._replace_hung_workers(trials)
            self.cluster.update()
            self._withdraw_outdated(trials)
            self.concurrency = self.cluster.concurrency(self.parked.values())
            self._ticked = time.monotonic()
            self.on_tick(min(self.concurrency, self.cluster.capacity(self.parked.values())))

    def put_back_unfinished(self) -> None:
        for tune_id in list(self.jobs):
            self.planner.put_back(self._release(tune_id))

    def _withdraw_outdated(self, trials: list[Any]) -> None:
        """A trial that still waits for a worker asks again, for what trials get now."""
        for trial in trials:
            is_waiting = trial.status == "PENDING" and trial.trial_id in self.jobs
            if is_waiting and self.placements[trial.trial_id] != self.cluster.placement:
                self.planner.put_back(self._release(trial.trial_id))
                self.controller.stop_trial(trial)

    def _replace_hung_workers(self, trials: list[Any]) -> None:
        live = (trial for trial in trials if trial.trial_id in self.jobs and trial.temporary_state.ray_actor)
        by_id = {self.jobs[trial.trial_id]: trial for trial in live}
        for trial_id, seconds in self.watch.hung(list(by_id)).items():
            cause = f"It was silent for {seconds:.0f} s. If a step or a scoring takes that long, raise --patience."
            self._given_up[by_id[trial_id].trial_id] = cause
            self.planner.notices.add(f"The worker of {trial_id} was given up. {cause}")
            ray.kill(by_id[trial_id].temporary_state.ray_actor)

    def _release(self, tune_id: str) -> str:
        self.watch.forget(self.jobs[tune_id])
        self.watch.waits_for_storage(self.jobs[tune_id], "")
        self._must_wait = False
        return self.jobs.pop(tune_id)


class _Proposals(Searcher):
    def __init__(self, driver: _Driver) -> None:
        super().__init__()
        self.driver = driver

    def suggest(self, trial_id: str) -> dict[str, Job] | str | None:
        return self.driver.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The planner has heard already, from the scheduler."""

    def save(self, checkpoint_path: str) -> None:
        """The ledger is the searcher's state."""


class _EarlyStopping(FIFOScheduler):
    def __init__(self, driver: _Driver) -> None:
        super().__init__()
        self.driver = driver

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.driver.controller = tune_controller
        self.driver.placements[trial.trial_id] = self.driver.cluster.placement
        trial.update_resources(self.driver.cluster.placement.resources())

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune would give each free worker to the oldest waiting trial, and drop the worker that is starting for it.

        Where trials are shorter than a worker's start, no new worker would ever arrive.
        """

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        message = result["message"]
        decide = self.driver.stays if isinstance(message, Greeting) else self.driver.goes_on
        goes_on = decide(trial.trial_id, message)
        message.worker = None  # Tune keeps each trial's last result
        return str(self.CONTINUE if goes_on else self.STOP)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self.driver.lost(trial)


class _Ticks(tune.Callback):
    def __init__(self, driver: _Driver) -> None:
        self.driver = driver

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.driver.tick(trials)


def run_trials(planner: Planner, cluster: Cluster, stop: Stop, watch: Watch, on_tick: Callable[[int], None]) -> bool:
    """Runs until the planner has nothing left, and says whether it got there.

    `on_tick` is called about once a second with the number of workers.
    """
    os.environ.update(_ENVIRONMENT)
    for name in ("ray", "ray.tune", "ray.train", "ray.air"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    gc.freeze()  # as in a worker
    while not stop.requested:
        driver = _Driver(planner, cluster, stop, watch, on_tick)
        try:
            _fit(driver)
        except _Abandon:
            break
        except tune.TuneError as error:  # it wraps whatever a hook raised
            raise error.__context__ or error from None
        if driver.done:
            return True
        if driver.issues_more:  # Tune ends unasked only for the signal, which it has for a moment at its start
            stop.note(signal.SIGUSR1)
        driver.put_back_unfinished()
    return False


def _fit(driver: _Driver) -> None:
    with tempfile.TemporaryDirectory(prefix="study-tune-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tune.Tuner(
            tune.with_resources(Worker, driver.cluster.placement.resources()),
            tune_config=tune.TuneConfig(
                search_alg=_Proposals(driver),
                scheduler=_EarlyStopping(driver),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=os.path.basename(scratch),  # noqa: PTH119
                storage_path=scratch,
                verbose=0,
                callbacks=[_Ticks(driver)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
