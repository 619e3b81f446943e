"""Makes an MLflow store hold what the ledger holds.

The mirror stores no state of its own. Each run is tagged with the revision of its trial, so any store, new,
stale or ahead of a restored ledger, can be asked what it lacks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from study.record.entries import Study, Trial
from study.record.folder import Folder
from study.record.ledger import Ledger
from study.record.names import file_name, mlflow_name
from study.record.schedule import Schedule
from study.record.standings import brief, chosen, standings
from study.tracking.artifacts import RunCheckpoints, time_to_upload
from study.tracking.description import describe
from study.tracking.outputs import DIGEST_TAG, RESULT_FILES, RESULT_FOLDERS, outputs_digest
from study.tracking.store import STUDY_TAG, TRIAL_TAG, Store, claim_experiment, every_page
from study.tracking.views import ORDER_TAG, WINNER_TAG, nth_color, save_views
from study.tracking.winners import Winners
from tasks.draws import key

STATUS = {
    "pending": "SCHEDULED",
    "running": "RUNNING",
    "completed": "FINISHED",
    "finished": "FINISHED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
_REVISION_TAG = "study.revision"
_PARENT_TAG = "mlflow.parentRunId"
_COLOR_TAG = "mlflow.runColor"
# Sending a run costs as much as many small steps. Most short trials end within this time, and are then sent only once.
_SECONDS_BEFORE_A_RUNNING_TRIAL_IS_SENT = 10
_BATCH = 800  # MLflow takes 1,000 items a call, params and tags included


@dataclass
class _Run:
    """What the mirror knows of a trial's run in the store."""

    id: str
    config_id: str
    checkpoints: RunCheckpoints
    revision: int = 0
    """The revision of the trial that the store holds in full, or 0 if it holds none in full."""
    step: int | None = -1
    """The last step whose metrics the store holds. None until the store has been asked."""
    in_sample: str = ""
    """The value of the run's tag `in_sample`, which can change without a new revision of the trial."""


def _has_just_started(trial: Trial) -> bool:
    return trial.outcome == "running" and 0 <= time.time() - trial.created < _SECONDS_BEFORE_A_RUNNING_TRIAL_IS_SENT


class Mirror:
    """Copies one study's trials, results and winners from its ledger to a store.

    While the store is down, any method can raise any of MLflow's errors, and a new Mirror then carries on. If a working
    store refuses one item, such as a checkpoint, only that item is left out: see `gaps`.
    """

    def __init__(
        self, folder: Folder, ledger: Ledger, store: Store, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self.folder = folder
        self.ledger = ledger
        self.store = store
        self.on_progress = on_progress
        self.study = ledger.study()
        self.client = store.client()
        self.experiment = claim_experiment(self.client, store, self.study, ledger.launches())
        self._runs: dict[str, _Run] = {}
        self._left_out: dict[tuple[str, str], str] = {}  # the cause, by the trial or study and its item
        self._pushed_revision = -1
        self._contenders = self.study.every_contender
        every_family = (contender.family for contender in self._contenders.values())
        self._families = list(dict.fromkeys([*self.study.space.arms, *every_family]))
        self._current_arms = self.study.contenders
        self._load_runs()
        with self._sending(self.study.name, "views"):
            save_views(self.client, self.experiment, self.study)
        on_progress()

    @property
    def gaps(self) -> str:
        """A sentence on the items that the store has refused, or an empty string if there are none."""
        if not self._left_out:
            return ""
        (owner, item), cause = next(iter(self._left_out.items()))
        more = f", and {len(self._left_out) - 1} more" if len(self._left_out) > 1 else ""
        return f"It lacks the {item} of {owner} ({cause}){more}."

    def push(self, again: bool = False, check: bool = False) -> None:
        """Sends every trial that has changed since the last call.

        With `again`, it also retries the items that were left out. With `check`, it sends a trial even if the run's tag
        says that the store has it.
        """
        if again:
            # Somebody may have deleted runs in the meantime.
            if self._left_out or self.client.get_run(self.parent).info.lifecycle_stage != "active":
                self._load_runs()
            self._left_out.clear()
        trials = self.ledger.trials(-1 if again else self._pushed_revision)
        if not trials:
            return
        schedule = Schedule(self.ledger.study(), trials=())
        pushed_revision = max([self._pushed_revision, *(trial.revision for trial in trials)])
        for trial in trials:
            if _has_just_started(trial) and not again:
                pushed_revision = min(pushed_revision, trial.revision - 1)
                continue
            run = self._runs.get(trial.id)
            in_sample = str(trial.phase == "confirm" and schedule.is_in_the_sample(trial)).lower()
            if run is None or run.revision != trial.revision or run.in_sample != in_sample or check:
                with self._sending(trial.id, "run"):
                    self._send(trial, run or self._create_run(trial), in_sample)
        self._record_run_ids()
        self._pushed_revision = pushed_revision

    def describe(self, answer: Sequence[str], has_a_report: bool = False) -> None:
        with self._sending(self.study.name, "description"):
            describe(self.client, self.experiment, self.study, self.parent if has_a_report else None, answer)

    def close(self, state: str, answer: Sequence[str] = ()) -> None:
        """Attaches the winners' models, the study's files and its answer, and ends the parent run."""
        study = self.ledger.study()
        trials = self.ledger.trials()
        for trial_id in self._runs.keys() - {trial.id for trial in trials}:  # from a ledger that was lost
            self.client.delete_run(self._runs.pop(trial_id).id)
        self._send_winners(study, trials, state)
        for path in (self.folder.path / name for name in RESULT_FILES):
            if path.exists():
                with self._sending(study.name, path.name), time_to_upload(path.stat().st_size):
                    self.client.log_artifact(self.parent, str(path))
        for folder in (self.folder.path / name for name in RESULT_FOLDERS):
            if folder.is_dir():
                with self._sending(study.name, folder.name):
                    self.client.log_artifacts(self.parent, str(folder), folder.name)
        self.describe(answer, has_a_report=True)
        self.client.set_tag(self.parent, "outcome", state)
        digest = "" if self._left_out else outputs_digest(self.folder, self.ledger, state)
        self.client.set_tag(self.parent, DIGEST_TAG, digest)
        ended = max([study.created, *(trial.ended or trial.created for trial in trials)])
        self.client.set_terminated(self.parent, STATUS[state], int(1000 * ended))

    def _send_winners(self, study: Study, trials: list[Trial], state: str) -> None:
        """Logs each arm's winning model, and the arm's mean score as a metric of the parent run."""
        from mlflow.entities import Metric, RunTag

        metric = study.space.confirm.metric
        rows = [row for row in standings(study, trials) if row.mean(metric) is not None]
        # A model is never deleted, so none is logged while a search of its arm may still end with a better one.
        settled = [row for row in rows if state in ("finished", "failed") or row.done >= row.planned]
        by_arm = {row.arm: row.winner for row in settled if row.winner and row.winner.id in self._runs}
        winners = Winners(self.client, self.experiment, self.folder.places(study))
        winning_runs = {self._runs[row.winner.id].id for row in rows if row.winner and row.winner.id in self._runs}
        self._mark_the_winners_runs(winning_runs)
        metrics = []
        tags = []
        for row in rows:
            ended = int(1000 * max(trial.ended or 0 for trial in row.scored))
            metrics.append(
                Metric(mlflow_name(f"{file_name(row.arm)}/{metric}"), row.mean(metric), ended, len(row.scored))
            )
        for arm, trial in by_arm.items():
            settings = chosen(trial, self._contenders[arm].arm)
            with self._sending(trial.id, "model"):
                if uri := winners.log(trial, self._runs[trial.id].id, settings, metric):
                    tags.append(RunTag(f"model.{file_name(arm)}", uri))
        winners.mark(winning_runs, self.parent)
        for start in range(0, len(metrics), 100):
            self.client.log_batch(self.parent, metrics=metrics[start : start + 100], tags=tags[start : start + 100])

    def _mark_the_winners_runs(self, run_ids: set[str]) -> None:
        ours = f"tags.`{STUDY_TAG}` = '{self.study.id}' and tags.{WINNER_TAG} = 'true'"
        marked = {run.info.run_id for run in every_page(partial(self.client.search_runs, [self.experiment], ours))}
        for run_id in marked ^ run_ids:  # the runs whose tag is wrong
            self.client.set_tag(run_id, WINNER_TAG, str(run_id in run_ids).lower())

    @contextmanager
    def _sending(self, owner: str, item: str) -> Iterator[None]:
        """Wraps the sending of one item of a trial or study. If the store refuses it, it is noted as left out."""
        try:
            yield
        except InterruptedError:
            raise
        except Exception as error:  # MLflow's errors share no base class
            self.client.get_experiment(self.experiment)  # raises if the whole store is down
            self._left_out[owner, item] = self.store.explain(error)
        self.on_progress()

    def _load_runs(self) -> None:
        """Reads which runs the store has for this study. If their parent was deleted, they get a new one."""
        ours = f"tags.`{STUDY_TAG}` = '{self.study.id}'"
        runs = every_page(partial(self.client.search_runs, [self.experiment], ours, max_results=500))
        parents = [run.info.run_id for run in runs if TRIAL_TAG not in run.data.tags]
        self.parent = parents[-1] if parents else self._create_parent()
        self.client.update_run(self.parent, status="RUNNING")
        self._runs = {}
        for run in (run for run in runs if TRIAL_TAG in run.data.tags):
            tags = run.data.tags
            if tags[TRIAL_TAG] in self._runs:  # a duplicate, from a request that timed out but was served
                self.client.delete_run(run.info.run_id)
                continue
            has_its_tags = tags.get(_PARENT_TAG) == self.parent and ORDER_TAG in tags
            revision = int(tags.get(_REVISION_TAG, 0)) if has_its_tags else 0
            checkpoints = RunCheckpoints(self.client, run.info, is_new=False)
            self._runs[tags[TRIAL_TAG]] = _Run(
                run.info.run_id, tags["config_id"], checkpoints, revision, None, tags.get("in_sample", "")
            )
        self._record_run_ids()

    def _record_run_ids(self) -> None:
        """Notes new runs in the ledger, for the study's tables. After a kill, the store is asked for them again."""
        recorded = self.ledger.run_ids()
        if new := {trial_id: run.id for trial_id, run in self._runs.items() if recorded.get(trial_id) != run.id}:
            self.ledger.put_run_ids(new)

    def _create_parent(self) -> str:
        tags = {STUDY_TAG: self.study.id, "phase": "study"}
        run = self.client.create_run(self.experiment, int(1000 * self.study.created), tags, self.study.name)
        return str(run.info.run_id)

    def _create_run(self, trial: Trial) -> _Run:
        settings = brief(chosen(trial, self._contenders[trial.arm].arm))
        name = f"{trial.id} {settings}".strip()[:250]
        tags = {
            STUDY_TAG: self.study.id,
            TRIAL_TAG: trial.id,
            "config_id": trial.config_id,
            "arm": trial.arm,
            "phase": trial.phase,
            **self._view_tags(trial),
            "origin": trial.origin,
        }
        created = self.client.create_run(self.experiment, int(1000 * trial.created), tags, name)
        run = _Run(created.info.run_id, trial.config_id, RunCheckpoints(self.client, created.info, is_new=True))
        self._runs[trial.id] = run
        return run

    def _view_tags(self, trial: Trial) -> dict[str, str]:
        """The tags that the views nest, filter, group and color by."""
        contender = self._contenders[trial.arm]
        return {
            _PARENT_TAG: self.parent,
            "family": contender.family,
            "budget_share": f"{contender.share:g}",
            "search": str(trial.search),
            ORDER_TAG: f"{key(trial.id):016x}"[-8:],
            _COLOR_TAG: nth_color(self._families.index(contender.family)),
        }

    def _send(self, trial: Trial, run: _Run, in_sample: str) -> None:
        """Brings a trial's run up to date: its settings, metrics, checkpoints, status and tags."""
        from mlflow.entities import Param, RunTag

        if run.config_id != trial.config_id:  # the lost ledger had proposed something else under this id
            self.client.delete_run(run.id)
            run = self._create_run(trial)
        if not run.revision:
            settings = trial.settings | chosen(trial, self._contenders[trial.arm].arm)
            named = {**settings, "arm": trial.arm, "seed": trial.seed, "parameters": trial.parameters}
            params = [
                Param(mlflow_name(name), "null" if value is None else str(value)) for name, value in named.items()
            ]
            with self._sending(trial.id, "settings"):
                self.client.log_batch(run.id, params=params)
        with self._sending(trial.id, "metrics"):
            self._send_metrics(trial, run)
        self._send_checkpoints(trial, run)
        if trial.outcome in ("pending", "running"):
            self.client.update_run(run.id, status=STATUS[trial.outcome])
        else:
            self.client.set_terminated(run.id, STATUS[trial.outcome], int(1000 * (trial.ended or time.time())))
        tags = {
            **self._view_tags(trial),
            "outcome": trial.outcome,
            "superseded": str(trial.superseded).lower(),
            "removed": str(trial.arm not in self._current_arms).lower(),
            "in_sample": in_sample,
            "error": trial.error[-4000:],
            "code_version": trial.code,
            "backend": trial.backend,
            "precision": trial.precision,
            **{f"hardware.{name}": value for name, value in dict(trial.hardware or {}).items()},
        }
        is_whole = all(owner != trial.id for owner, _ in self._left_out)
        run.revision = trial.revision if is_whole else 0
        run.in_sample = in_sample
        tags[_REVISION_TAG] = str(run.revision)  # last, as it says that all the rest has arrived
        self.client.log_batch(run.id, tags=[RunTag(name, str(value)) for name, value in tags.items()])

    def _send_metrics(self, trial: Trial, run: _Run) -> None:
        from mlflow.entities import Metric

        if run.step is None:
            run.step = max((point.step for point in self.client.get_metric_history(run.id, "flops")), default=-1)
        metrics = []
        for evaluation in self.ledger.evaluations(trial.id):
            # The last step may be sent again, as MLflow ignores a value that it has for the same step and time.
            if evaluation.step > run.step or (trial.scored_again and evaluation.step == trial.steps):
                # The FLOPs go last, so that their arrival says that the whole step has arrived.
                values = {**evaluation.metrics, "flops": evaluation.flops}
                for name, value in values.items():
                    logged_at = evaluation.time
                    if trial.replaced_at and evaluation.step == trial.steps and name in trial.scores:
                        logged_at = trial.replaced_at  # of two values at one step, MLflow shows the later
                    metrics.append(Metric(mlflow_name(name), value, int(1000 * logged_at), evaluation.step))
        for start in range(0, len(metrics), _BATCH):
            self.client.log_batch(run.id, metrics=metrics[start : start + _BATCH])
        if metrics:
            run.step = metrics[-1].step

    def _send_checkpoints(self, trial: Trial, run: _Run) -> None:
        if self.study.space.checkpoints.keep != "all" and not trial.finished:
            return
        lasting = [checkpoint for checkpoint in trial.checkpoints if not checkpoint.for_recovery]
        for checkpoint in lasting:
            item = f"checkpoint {Path(checkpoint.path).name}"
            if (trial.id, item) not in self._left_out:
                with self._sending(trial.id, item):
                    run.checkpoints.send(checkpoint, self.folder.places(self.study))
        run.checkpoints.keep_only(lasting)
