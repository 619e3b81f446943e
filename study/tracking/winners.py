"""Each arm's winner as an MLflow model."""

import re
import shutil
import tempfile
import time
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

from search_spaces.spec.trust import Untrusted
from study.record.entries import Trial
from study.record.folder import read_checkpoint
from study.record.names import mlflow_name
from study.record.provenance import PACKAGES
from study.record.storage import Storage
from study.tracking.artifacts import hard_link, time_to_upload
from study.tracking.store import TRIAL_TAG, every_page
from study.tracking.views import WINNER_TAG
from tasks.reading.files import Files

_REQUIREMENTS = ("mlflow", "torch", "numpy", "pydantic", "safetensors", "pyyaml", "chardet")
_PRETRAINED_REQUIREMENTS = ("transformers", "tokenizers")
_DATA = "data/trial"  # the folder of the weights and the study's files, inside a saved model
_RUN_ARTIFACT = "model"  # the model's folder in its run, on a server without logged models
_UNNEEDED_PACKAGES = ("tracking", "search", "cluster", "analysis", "report", "session", "cli")


def _save_model(checkpoint: bytes, files: Files, scratch: Path) -> Path:
    """Saves a checkpoint as a pyfunc model under `scratch`, and returns its folder.

    The model carries its code, and nothing in it is pickled. This reads every file that the model needs through
    `files`, so that `files.sizes` lists them afterwards.
    """
    import mlflow.pyfunc

    from search_spaces.spec.trial import TrialConfig
    from study.record import pyfunc  # these import torch, which most commands can do without
    from study.training.checkpoint import Checkpoint

    data = Storage(str(scratch / "trial"))
    data.write(pyfunc.WEIGHTS, checkpoint)
    settings = Checkpoint.from_bytes(checkpoint).state.config
    if plugin := settings.get("plugin"):
        files.content(plugin)
    with suppress(Untrusted):
        for file in TrialConfig.of(settings, files).files_in_settings():
            file.content()
    requirements = [*_REQUIREMENTS, *(_PRETRAINED_REQUIREMENTS if settings["model"]["kind"] == "pretrained" else ())]
    unneeded = shutil.ignore_patterns("__pycache__", "*.yaml", *_UNNEEDED_PACKAGES)
    code = [str(shutil.copytree(package, scratch / "code" / package.name, ignore=unneeded)) for package in PACKAGES]
    mlflow.pyfunc.save_model(
        scratch / "model",
        loader_module=pyfunc.__name__,
        data_path=data.location,
        code_paths=code,
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in requirements],
    )
    return scratch / "model"


class Winners:
    """Logs the winners' models to one experiment, and marks which of its models are the current winners."""

    def __init__(self, client: Any, experiment: str, places: list[Storage]) -> None:
        from mlflow import MlflowException

        self._client = client
        self._experiment = experiment
        self._places = places
        self._has_logged_models = True
        try:
            logged = every_page(partial(client.search_logged_models, [experiment]))
        except MlflowException as error:
            if error.get_http_status_code() != HTTPStatus.NOT_FOUND:
                raise
            self._has_logged_models = False  # as on a server of MLflow 2
            logged = []
        self._logged = [model for model in logged if TRIAL_TAG in model.tags]
        for model in [model for model in self._logged if model.status != "READY"]:  # its upload was cut short
            self._remove(model)

    def mark(self, run_ids: set[str], parent: str) -> None:
        """Marks the models of these runs as the winners. The others are not deleted, as someone may have their URI.

        MLflow's page of models shows no tags, so the mark is also a metric, which belongs to the `parent` run.
        """
        from mlflow.entities import Metric

        for model in self._logged:
            is_a_winner = model.source_run_id in run_ids
            shown = max(
                (each for each in model.metrics or () if each.key == WINNER_TAG),
                key=attrgetter("timestamp"),
                default=None,
            )
            if model.tags.get(WINNER_TAG) != str(is_a_winner).lower():
                self._client.set_logged_model_tags(model.model_id, {WINNER_TAG: str(is_a_winner).lower()})
            if shown is None or shown.value != is_a_winner:
                mark = Metric(WINNER_TAG, float(is_a_winner), int(1000 * time.time()), 0, model.model_id)
                self._client.log_batch(parent, [mark])

    def log(self, trial: Trial, run_id: str, settings: dict[str, Any], metric: str) -> str | None:
        """Logs a trial's model unless the store has it, and returns its URI. None if the trial's weights are gone."""
        logged = [model for model in self._logged if model.source_run_id == run_id]
        if logged and self._client.list_logged_model_artifacts(logged[0].model_id):
            return str(logged[0].model_uri)
        in_the_run = f"runs:/{run_id}/{_RUN_ARTIFACT}"
        if not self._has_logged_models and self._client.get_run(run_id).data.tags.get("model") == in_the_run:
            return in_the_run
        data = read_checkpoint(trial.checkpoints[-1], *self._places) if trial.checkpoints else None
        if not data:
            return None
        for model in logged:
            self._remove(model)
        files = Files(*self._places)
        with tempfile.TemporaryDirectory() as scratch:
            saved = _save_model(data, files, Path(scratch))
            with time_to_upload(len(data) + sum(files.sizes.values())):
                if self._has_logged_models:
                    uri = self._upload(saved, files, trial, run_id, settings, metric)
                else:
                    self._add_files(files, saved)
                    self._client.log_artifacts(run_id, str(saved), _RUN_ARTIFACT)
                    uri = in_the_run
        self._client.set_tag(run_id, "model", uri)
        return uri

    def _add_files(self, files: Files, model: Path) -> None:
        """Puts the files that a model needs to run, such as a plug-in but not a corpus, into the model's folder."""
        local_places = [place for place in self._places if not place.remote]
        for name in files.sizes:
            hard_link(name, local_places, model / _DATA / name)
        files.keep_in(Storage(str(model / _DATA)))  # any that could not be linked, or whose link is damaged

    def _upload(
        self, saved: Path, files: Files, trial: Trial, run_id: str, settings: dict[str, Any], metric: str
    ) -> str:
        """Uploads the folder `saved` as one of MLflow's logged models, with its score, and returns its URI."""
        from mlflow.entities import LoggedModelOutput, Metric
        from mlflow.utils.file_utils import local_file_uri_to_path

        client = self._client
        name = re.sub(r"[/:.%\"']", "_", trial.arm)  # MLflow refuses these
        params = {mlflow_name(path): str(value) for path, value in settings.items()}
        tags = {TRIAL_TAG: trial.id, WINNER_TAG: "true"}
        model = client.create_logged_model(self._experiment, name, run_id, tags, params)
        # In a store on this disk the files are hard-linked, so a pretrained model's source takes no further space.
        is_local = model.artifact_location.startswith("file:")
        self._add_files(files, Path(local_file_uri_to_path(model.artifact_location)) if is_local else saved)
        client.log_model_artifacts(model.model_id, str(saved))
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, trial.steps)])
        if score := trial.scores.get(metric):
            ended = int(1000 * (trial.ended or 0))
            client.log_batch(run_id, [Metric(mlflow_name(metric), score.value, ended, trial.steps, model.model_id)])
        self._logged.append(client.finalize_logged_model(model.model_id, "READY"))
        return str(model.model_uri)

    def _remove(self, model: Any) -> None:
        self._client.delete_logged_model(model.model_id)
        self._logged.remove(model)
