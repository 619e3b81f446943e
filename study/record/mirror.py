"""Makes an MLflow store hold what the ledger holds.

The mirror stores no state of its own. Each run is tagged with the revision of its trial, so any store, new,
stale or ahead of a restored ledger, can be asked what it lacks.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search_spaces.spec.files import Files
from study.record.entries import Trial, file_name
from study.record.folder import Folder, read_checkpoint
from study.record.ledger import Ledger
from study.record.standings import brief, chosen, standings
from study.record.tracking import STUDY_TAG, VIEW, Store, find_experiment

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
RESULT_FILES = (
    "report.html",
    "summary.csv",
    "verdicts.csv",
    "scaling.csv",
    "trials.parquet",
    "metrics.parquet",
    "space.yaml",
)

_TRIAL_TAG = "trial"
_REVISION_TAG = "study.revision"
# What is known of a checkpoint that an earlier mirror uploaded.
_WHOLE = "whole"
_PERHAPS_CUT = "perhaps cut short"
_BATCH = 800  # MLflow takes 1,000 items a call, params and tags included


@dataclass
class _Run:
    id: str
    config_id: str
    revision: int = 0
    step: int | None = -1
    """The last one whose metrics the store holds; None until it is asked."""
    files: dict[str, str] | None = None
    """The digest of each checkpoint that the store holds, by name, or else _WHOLE or _PERHAPS_CUT."""


class Mirror:
    """Any method can raise any of MLflow's errors. A new Mirror then carries on where this one stopped."""

    def __init__(
        self, folder: Folder, ledger: Ledger, store: Store, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self.folder = folder
        self.ledger = ledger
        self.on_progress = on_progress
        self.study = ledger.study()
        self.client = store.client()
        self.experiment = find_experiment(self.client, self.study.id) or self._create_experiment(store)
        self._runs: dict[str, _Run] = {}
        self._cursor = -1
        self._contenders = self.study.every_contender
        self._current = self.study.contenders
        self.parent = self._adopt_runs() or self._create_parent()
        self.client.update_run(self.parent, status="RUNNING")
        on_progress()

    def push(self) -> None:
        """Sends every trial that changed since the last call."""
        trials = self.ledger.trials(self._cursor)
        for trial in trials:
            run = self._runs.get(trial.id)
            if run is None or run.revision != trial.revision:
                self._send(trial, run or self._create_run(trial))
                self.on_progress()
        self._cursor = max([self._cursor, *(trial.revision for trial in trials)])

    def close(self, state: str) -> None:
        """Attaches the winners' models and the study's files, and ends the parent run."""
        from mlflow.entities import Metric, RunTag

        study = self.ledger.study()
        trials = self.ledger.trials()
        for trial_id in self._runs.keys() - {trial.id for trial in trials}:  # from a ledger that was lost
            self.client.delete_run(self._runs.pop(trial_id).id)
        metric = study.space.confirm.metric
        metrics = []
        tags = [RunTag("outcome", state)]
        for row in standings(study, trials):
            mean = row.mean(metric)
            if mean is None:
                continue
            name = file_name(row.arm)
            ended = int(1000 * max(trial.ended or 0 for trial in row.scored))
            metrics.append(Metric(f"{name}/{metric}", mean, ended, len(row.scored)))
            if uri := self._log_model(row.scored[0]):
                tags.append(RunTag(f"model.{name}", uri))
        for start in range(0, len(metrics) + 1, 100):
            self.client.log_batch(self.parent, metrics=metrics[start : start + 100], tags=tags[start : start + 100])
        for name in RESULT_FILES:
            if (self.folder.path / name).exists():
                self.client.log_artifact(self.parent, str(self.folder.path / name))
        self.client.set_terminated(self.parent, STATUS[state])

    def _create_experiment(self, store: Store) -> str:
        name = self.study.name
        number = 1
        while self.client.get_experiment_by_name(name):
            number += 1
            name = f"{self.study.name} ({number})"
        tags = {
            STUDY_TAG: self.study.id,
            "mlflow.experimentKind": "custom_model_development",
            "mlflow.note.content": self.study.space.question[:4000],
        }
        return str(self.client.create_experiment(name, store.artifact_location(self.study.id), tags))

    def _all_runs(self) -> Iterator[Any]:
        token = None
        while True:
            ours = f"tags.`{STUDY_TAG}` = '{self.study.id}'"
            page = self.client.search_runs([self.experiment], ours, max_results=500, page_token=token)
            yield from page
            token = page.token
            if not token:
                return

    def _adopt_runs(self) -> str | None:
        """Takes over the runs that the store has, and returns the parent's id."""
        parent = None
        for run in list(self._all_runs()):
            tags = run.data.tags
            if _TRIAL_TAG not in tags:
                parent = run.info.run_id
            elif tags[_TRIAL_TAG] in self._runs:  # a request that timed out, and was served after all
                self.client.delete_run(run.info.run_id)
            else:
                revision = int(tags.get(_REVISION_TAG, 0))
                self._runs[tags[_TRIAL_TAG]] = _Run(run.info.run_id, tags["config_id"], revision, step=None)
        self.ledger.put_run_ids({trial_id: run.id for trial_id, run in self._runs.items()})
        return parent

    def _create_parent(self) -> str:
        tags = {STUDY_TAG: self.study.id, "phase": "study"}
        run = self.client.create_run(self.experiment, int(1000 * self.study.created), tags, self.study.name)
        self._save_view(run.info.run_id)
        return str(run.info.run_id)

    def _save_view(self, parent: str) -> None:
        """Left to itself, the runs table shows no metric, and hides the trials under their parent."""
        space = self.study.space
        columns = [
            "attributes.`Duration`",
            *(f"metrics.`{name}`" for name in (space.objective.metric, space.confirm.metric, "flops")),
            "params.`parameters`",
            *(f"tags.`{name}`" for name in ("arm", "phase", "outcome")),
        ]
        view = {
            "selectedColumns": columns,
            "runsExpanded": {parent: True},
            "orderByKey": "tags.`mlflow.runName`",
            "orderByAsc": True,
        }
        self.client.set_experiment_tag(self.experiment, f"mlflow.sharedViewState.{VIEW}", json.dumps(view))

    def _create_run(self, trial: Trial) -> _Run:
        contender = self._contenders[trial.arm]
        settings = brief(chosen(trial, contender.arm))
        name = f"{trial.id} {settings}".strip()[:250]
        tags = {
            "mlflow.parentRunId": self.parent,
            STUDY_TAG: self.study.id,
            _TRIAL_TAG: trial.id,
            "config_id": trial.config_id,
            "arm": trial.arm,
            "family": contender.family,
            "budget_share": f"{contender.share:g}",
            "search": str(trial.search),
            "phase": trial.phase,
            "origin": trial.origin,
        }
        created = self.client.create_run(self.experiment, int(1000 * trial.created), tags, name)
        run = _Run(created.info.run_id, trial.config_id, files={})
        self._runs[trial.id] = run
        self.ledger.put_run_ids({trial.id: run.id})
        return run

    def _send(self, trial: Trial, run: _Run) -> None:
        from mlflow.entities import Param, RunTag

        if run.config_id != trial.config_id:  # the lost ledger had proposed something else under this id
            self.client.delete_run(run.id)
            run = self._create_run(trial)
        if not run.revision:
            params = {**trial.settings, "arm": trial.arm, "seed": trial.seed, "parameters": trial.parameters}
            self.client.log_batch(run.id, params=[Param(name, str(value)) for name, value in params.items()])
        self._send_metrics(trial, run)
        self._send_checkpoints(trial, run)
        if trial.outcome in ("pending", "running"):
            self.client.update_run(run.id, status=STATUS[trial.outcome])
        else:
            self.client.set_terminated(run.id, STATUS[trial.outcome], int(1000 * (trial.ended or time.time())))
        tags = {
            "outcome": trial.outcome,
            "superseded": str(trial.superseded).lower(),
            "removed": str(trial.arm not in self._current).lower(),
            "error": trial.error[-4000:],
            "code_version": trial.code,
            "backend": trial.backend,
            "precision": trial.precision,
            **{f"hardware.{key}": value for key, value in (dict(trial.hardware or {})).items()},
            _REVISION_TAG: trial.revision,  # last, as it says that all the rest has arrived
        }
        self.client.log_batch(run.id, tags=[RunTag(name, str(value)) for name, value in tags.items()])
        run.revision = trial.revision

    def _send_metrics(self, trial: Trial, run: _Run) -> None:
        from mlflow.entities import Metric

        if run.step is None:
            run.step = max((point.step for point in self.client.get_metric_history(run.id, "flops")), default=-1)
        metrics = []
        for evaluation in self.ledger.evaluations(trial.id):
            # MLflow takes a value that it has for this step and time only once.
            if evaluation.step > run.step or (trial.scored_again and evaluation.step == trial.steps):
                # The FLOPs go last, so that their arrival says that the whole step has arrived.
                values = {**evaluation.metrics, "flops": evaluation.flops}
                milliseconds = int(1000 * evaluation.time)
                metrics += [Metric(name, value, milliseconds, evaluation.step) for name, value in values.items()]
        for start in range(0, len(metrics), _BATCH):
            self.client.log_batch(run.id, metrics=metrics[start : start + _BATCH])
        if metrics:
            run.step = metrics[-1].step

    def _send_checkpoints(self, trial: Trial, run: _Run) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        if run.files is None:
            listed = self.client.list_artifacts(run.id, "checkpoints")
            # The newest may have been cut short when the last mirror stopped, so it is sent again.
            names = sorted(Path(file.path).name for file in listed)
            run.files = {name: _PERHAPS_CUT if name == names[-1] else _WHOLE for name in names}
        if self.study.space.checkpoints.keep != "all" and not trial.finished:
            return
        wanted = {Path(checkpoint.path).name: checkpoint for checkpoint in trial.checkpoints}
        for name, checkpoint in wanted.items():
            if run.files.get(name) in (_WHOLE, checkpoint.sha256):
                continue
            if data := read_checkpoint(checkpoint, *self.folder.places(self.study)):
                with tempfile.TemporaryDirectory() as scratch:
                    Path(scratch, name).write_bytes(data)
                    self.client.log_artifact(run.id, str(Path(scratch, name)), "checkpoints")
                run.files[name] = checkpoint.sha256
                self.on_progress()
        for name in run.files.keys() - wanted.keys():
            uri = self.client.get_run(run.id).info.artifact_uri
            get_artifact_repository(uri, tracking_uri=self.client.tracking_uri).delete_artifacts(f"checkpoints/{name}")
            del run.files[name]

    def _log_model(self, trial: Trial) -> str | None:
        from study.record.pyfunc import save_model

        run = self._runs[trial.id]
        uri = f"runs:/{run.id}/model"
        if "model" in self.client.get_run(run.id).data.tags:
            return uri
        if not trial.checkpoints:
            return None
        places = self.folder.places(self.study)
        data = read_checkpoint(trial.checkpoints[-1], *places)
        if not data:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            saved = save_model(data, Files(*places), Path(scratch))
            self.client.log_artifacts(run.id, str(saved), "model")
        self.client.set_tag(run.id, "model", uri)
        self.on_progress()
        return uri
